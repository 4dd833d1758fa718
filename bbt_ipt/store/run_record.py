"""What run.json holds."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from bbt_ipt.core.records import Cost, Framing, ModelInfo, SentenceModel
from bbt_ipt.core.settings import RunSettings
from bbt_ipt.core.validation import Validated
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.measures.selection import DevCheck

FORMAT = 2
"""Format 2 adds the readout and adapters. A run with neither is written as 1."""
_OMITTED_IF_NONE: Any = Field(exclude_if=lambda value: value is None)


class StartAndResult(Validated):
    start_score: float
    test_score: float


class Ladder(Validated):
    """Test scores on the same rows. The first two are calibrated if the run is."""

    untuned: float | None
    """A method that reads no language model has none."""
    tuned: float
    untuned_readout: float | None
    tuned_readout: float | None


class RowCounts(Validated):
    pool: int
    train: int
    dev: int
    test: int
    shots_digest: str
    test_digest: str
    source: dict[str, Any] | None
    """How to read the task again, if it came from a file."""


class SubspaceUsed(Validated):
    name: str
    checksum: str
    dim: int
    unit: float = Field(default=1.0, exclude_if=lambda unit: unit == 1)


class RunRecord(Validated):
    format: int
    task: str
    method: str
    label: str | None
    """The method's name in a sweep, if that is another."""
    seed: int
    metric: str
    start_score: float
    test_score: float
    uncalibrated: StartAndResult
    majority_score: float | None
    notes: list[str]
    test_resamples: list[float]
    train_loss: float
    start_dev_score: float
    dev_score: float
    z: list[float]
    calibration: Calibration | None
    learning_rate: float | None
    cost: Cost
    category: str
    rows: RowCounts
    framing: Framing
    prompt_length: int
    model: ModelInfo
    subspace: SubspaceUsed | None
    init: str | None
    """The method of the run that it started from."""
    config: RunSettings
    ran_on: str
    versions: dict[str, str]
    history: list[DevCheck]
    checksum: str
    ladder: Ladder | None = None
    tuned_resamples: Annotated[list[float] | None, _OMITTED_IF_NONE] = None
    """Those of `ladder.tuned`, if that is not the test score."""
    calibration_error: float | None = None
    sentence_model: Annotated[SentenceModel | None, _OMITTED_IF_NONE] = None
    seen: Annotated[bool | None, _OMITTED_IF_NONE] = None
    reconstructed_score: Annotated[float | None, _OMITTED_IF_NONE] = None
    shots_seen_by_msf: Annotated[int | None, _OMITTED_IF_NONE] = None
    loss_curve: Annotated[list[list[int | float]] | None, _OMITTED_IF_NONE] = None

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.calibration and len(self.calibration.bias) != len(self.framing.labels):
            raise ValueError("calibration.bias needs a number for each label")
        return self
