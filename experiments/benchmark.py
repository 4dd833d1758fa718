"""The benchmark of the scoring engine, as a script: python experiments/benchmark.py"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    runpy.run_module("experiments.benchmarks.engine", run_name="__main__")
