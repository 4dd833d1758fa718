"""Where `bbt-ipt get-tasks gym` puts the public tasks, when it is run at the root of the repository."""

import os
from pathlib import Path

GYM = Path(os.environ.get("BBT_IPT_GYM") or Path(__file__).resolve().parents[1] / "gym")
