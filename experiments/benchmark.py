"""The benchmark of the scoring engine, as a script: python experiments/benchmark.py"""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

if __name__ == "__main__":
    from experiments.benchmarks.engine import main

    main()
