"""A finished run, in memory and as a folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bbt_ipt import files
from bbt_ipt.hub import locate

FORMAT = 1
RECORD, TENSORS, PREDICTIONS = "run.json", "prompt.safetensors", "predictions.json"
WEIGHT_PREFIX = "weights/"


@dataclass
class Run:
    record: dict[str, Any]
    arrays: files.Arrays = field(repr=False)
    """"prompt"; and a probe's or a fine-tuned model's weights under WEIGHT_PREFIX."""
    test_predictions: list[str] = field(default_factory=list, repr=False)

    @property
    def prompt(self) -> np.ndarray:
        return self.arrays["prompt"]

    @property
    def weights(self) -> files.Arrays:
        return {k.removeprefix(WEIGHT_PREFIX): v for k, v in self.arrays.items() if k.startswith(WEIGHT_PREFIX)}

    def write(self, folder: Path) -> None:
        files.write_arrays(folder / TENSORS, self.arrays)
        if self.test_predictions:
            files.write_json(folder / PREDICTIONS, {"format": FORMAT, "test": self.test_predictions})
        files.write_json(folder / RECORD, self.record)  # last, because it marks the run as finished


def read_run(name: str | Path) -> Run:
    from bbt_ipt.calibration import Calibration
    from bbt_ipt.records import ModelInfo
    from bbt_ipt.tasks.task import Framing

    folder = locate(name, RECORD, "run")
    record = files.read_json(folder / RECORD, FORMAT)
    with files.reading(folder / RECORD):
        # Built only to find damage here, before a model is loaded.
        ModelInfo(**record["model"])
        framing = Framing.from_json(record["framing"])
        if record["calibration"]:
            Calibration(**record["calibration"]).apply(np.zeros(len(framing.labels)))
        arrays, _ = files.read_arrays(folder / TENSORS, record["checksum"])
        saved = folder / PREDICTIONS
        return Run(record, arrays, files.read_json(saved, FORMAT)["test"] if saved.is_file() else [])
