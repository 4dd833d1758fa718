"""A finished run, in memory and as a folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, from_arrays
from bbt_ipt.core.validation import Validated
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.store.folders import RUN_RECORD
from bbt_ipt.store.hub import locate
from bbt_ipt.store.run_record import FORMAT, RunRecord

TENSORS, PREDICTIONS = "prompt.safetensors", "predictions.json"
_WEIGHTS = "weights/"


@dataclass(frozen=True)
class Solution:
    """All that predicting needs, besides the model and the framing."""

    adaptation: Adaptation
    """One candidate."""
    calibration: Calibration | None = None
    weights: files.Arrays = field(default_factory=dict)
    """The method's own: a probe's, or a fine-tuned model's."""

    def arrays(self) -> files.Arrays:
        return {"prompt": self.adaptation.arrays()["prompts"][0]} | files.nest(_WEIGHTS, self.weights)

    @classmethod
    def read(cls, record: RunRecord, arrays: files.Arrays) -> "Solution":
        return cls(from_arrays({"prompts": arrays["prompt"][None]}), record.calibration, files.unnest(_WEIGHTS, arrays))


class _Predictions(Validated):
    format: int = 1
    test: list[str]


@dataclass(frozen=True)
class Run:
    record: RunRecord
    document: dict[str, Any] = field(repr=False)
    """The record as plain data. That of a saved run is its file, whichever release wrote it."""
    solution: Solution = field(repr=False)
    test_predictions: list[str] = field(default_factory=list, repr=False)

    def write(self, folder: Path) -> None:
        files.write_arrays(folder / TENSORS, self.solution.arrays())
        if self.test_predictions:
            files.write_json(folder / PREDICTIONS, _Predictions(test=self.test_predictions).model_dump())
        files.write_json(folder / RUN_RECORD, self.document)  # last, because it marks the run as finished


def read_run(name: str | Path) -> Run:
    folder = locate(name, RUN_RECORD, "run")
    record = files.read_record(folder / RUN_RECORD, RunRecord, FORMAT)
    arrays, _ = files.read_arrays(folder / TENSORS, record.checksum)
    saved = folder / PREDICTIONS
    predictions = files.read_record(saved, _Predictions, FORMAT).test if saved.is_file() else []
    return Run(record, files.read_json(folder / RUN_RECORD, FORMAT), Solution.read(record, arrays), predictions)
