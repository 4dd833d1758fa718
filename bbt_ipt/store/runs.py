"""A finished run, in memory and as a folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, from_arrays
from bbt_ipt.core.records import Cost
from bbt_ipt.core.validation import Validated
from bbt_ipt.heads.readout import Readout
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.store import migration
from bbt_ipt.store.findings import Baked
from bbt_ipt.store.folders import RUN_RECORD
from bbt_ipt.store.hub import locate
from bbt_ipt.store.run_record import RunRecord

TENSORS = "prompt.safetensors"
PREDICTIONS = "predictions.json"
_WEIGHTS = "weights/"
_ADAPTER = "adapter/"
_READOUT = "readout/"


@dataclass(frozen=True)
class Solution:
    """All that predicting needs, besides the model and the framing."""

    adaptation: Adaptation
    """One candidate."""
    calibration: Calibration | None = None
    weights: files.Arrays = field(default_factory=dict)
    """The method's own: a probe's, or a fine-tuned model's."""
    readout: Readout | None = None

    def arrays(self) -> files.Arrays:
        tuned = self.adaptation.arrays()
        arrays = {"prompt": tuned["prompts"][0]} if "prompts" in tuned else files.nest(_ADAPTER, tuned)
        head = files.nest(_READOUT, self.readout.arrays()) if self.readout else {}
        return arrays | files.nest(_WEIGHTS, self.weights) | head

    @classmethod
    def read(cls, record: RunRecord, arrays: files.Arrays) -> "Solution":
        adaptation = from_arrays(files.unnest(_ADAPTER, arrays) or {"prompts": arrays["prompt"][None]})
        readout = Readout.read(head) if (head := files.unnest(_READOUT, arrays)) else None
        return cls(adaptation, record.calibration, files.unnest(_WEIGHTS, arrays), readout)


class _Predictions(Validated):
    format: int = 1
    test: list[str]
    trained_on: str = ""
    chosen_on: str = ""
    examples: list[tuple[str, str, str]] = []
    baked: Baked | None = None
    as_written: list[str] = []

    @property
    def shown(self) -> list[tuple[str, str, str]]:
        """A few prompts, each with its answer before and after."""
        return [(one.question, one.bare, one.baked) for one in self.baked.answers] if self.baked else self.examples


@dataclass(frozen=True)
class Run:
    record: RunRecord
    document: dict[str, Any] = field(repr=False)
    """The record as plain data."""
    solution: Solution = field(repr=False)
    test_predictions: list[str] = field(default_factory=list, repr=False)
    trained_on: list[str] = field(default_factory=list, repr=False)
    """The ids of the rows that anything was fitted to, in this run or those that it went on from."""
    chosen_on: list[str] = field(default_factory=list, repr=False)
    examples: list[tuple[str, str, str]] = field(default_factory=list, repr=False)
    """A few test prompts, each with its answer before and after. They are the user's, so no export holds them."""
    baked: Baked | None = field(default=None, repr=False)
    test_as_written: list[str] = field(default_factory=list, repr=False)
    """The test answers as a reward got them, if those differ from the predictions."""

    @classmethod
    def of(cls, record: RunRecord, solution: Solution, **about_rows: Any) -> "Run":
        sealed = record.model_copy(update={"seals": migration.run_seals(record.model_dump())})
        return cls(sealed, sealed.model_dump(), solution, **about_rows)

    @property
    def source_files(self) -> list[Path]:
        """What the run was tuned and tested on, if that came from files."""
        source = self.record.rows.source or {}
        return [Path(name) for name in (source.get("path"), source.get("test")) if isinstance(name, str)]

    def write(self, folder: Path) -> None:
        files.write_arrays(folder / TENSORS, self.solution.arrays())
        if self.test_predictions or self.trained_on:
            about_rows = _Predictions(
                test=self.test_predictions,
                trained_on=" ".join(self.trained_on),
                chosen_on=" ".join(self.chosen_on),
                examples=self.examples,
                baked=self.baked,
                as_written=self.test_as_written,
            )
            files.write_json(folder / PREDICTIONS, about_rows.model_dump())
        files.write_json(folder / RUN_RECORD, self.document)  # last, because it marks the run as finished


def read_document(path: Path, written: dict[str, Any]) -> tuple[RunRecord, dict[str, Any]]:
    """The record, checked, and as plain data in today's format."""
    document = migration.run(written)
    record = files.validated(path, RunRecord, document)
    files.check_unchanged(path, migration.broken_seal(written, migration.run_seals(written), sealed_since=2))
    missing = sorted(set(Cost.__annotations__) - set(document["cost"]))
    if missing:  # its defaults must not stand in
        raise files.damaged(path, f"cost.{missing[0]} is missing")
    return record, document


def read_predictions(folder: Path) -> _Predictions:
    empty = _Predictions(test=[])
    path = folder / PREDICTIONS
    return files.validated(path, _Predictions, files.read_json(path, empty.format)) if path.is_file() else empty


def read_run(name: str | Path) -> Run:
    folder = locate(name, RUN_RECORD, "run")
    record, document = read_document(folder / RUN_RECORD, files.read_json(folder / RUN_RECORD, migration.RUN_FORMAT))
    arrays, _ = files.read_arrays(folder / TENSORS, record.checksum)
    rows = read_predictions(folder)
    return Run(
        record,
        document,
        Solution.read(record, arrays),
        rows.test,
        rows.trained_on.split(),
        rows.chosen_on.split(),
        rows.examples,
        rows.baked,
        rows.as_written,
    )
