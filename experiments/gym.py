"""Where the collection of public tasks is. It holds tasks/NAME and splits/NAME.json."""

import os
from pathlib import Path

GYM = Path(os.environ.get("BBT_IPT_GYM") or Path(__file__).resolve().parents[2] / "shared" / "gym")
