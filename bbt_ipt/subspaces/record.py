"""What subspace.json holds."""

from typing import Any, Self, get_args

from pydantic import Field, model_validator

from bbt_ipt.core.records import Kind, ModelInfo
from bbt_ipt.core.templates import check_template
from bbt_ipt.core.validation import Validated


class TrainingTask(Validated):
    """A task that MSF trained on. Its scores are on dev rows."""

    name: str
    kind: Kind
    category: str
    metric: str
    labels: tuple[str, ...]
    row_hashes: str
    start_score: float
    own_score: float | None = None
    """With its own prompt. Nothing is tuned for a task alone in a subspace of adapters."""
    reconstructed_score: float
    code: list[float]
    example: tuple[str, str, str] | None = Field(default=None, exclude_if=lambda example: example is None)
    """Of a style: a request, and its answer before and after."""
    unit: float = Field(default=1.0, gt=0, exclude_if=lambda unit: unit == 1)


class TrainingCheck(Validated):
    step: int | None
    dev_loss: float
    dev_score: float


class SubspaceRecord(Validated):
    kind: str
    model: ModelInfo
    checksum: str
    dim: int
    prompt_length: int
    templates: dict[Kind, str]
    settings: dict[str, Any]
    versions: dict[str, str]
    peak_memory_mb: float
    history: list[TrainingCheck]
    skipped: dict[str, str]
    """Why each was."""
    tasks: list[TrainingTask]

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if set(self.templates) != set(get_args(Kind)):
            raise ValueError("templates needs one for each kind of task")
        for kind, template in self.templates.items():
            check_template(f"templates.{kind}", template)
        if min(self.model.hidden_size, self.model.embedding_scale) <= 0:
            raise ValueError("model.hidden_size and model.embedding_scale must be above 0")
        if self.kind == "prompt" and any(task.own_score is None for task in self.tasks):
            raise ValueError("each of tasks needs an own_score")
        if len(self.tasks) < 2:
            raise ValueError("tasks needs at least two")
        if any(len(task.code) != self.dim for task in self.tasks):
            raise ValueError(f"each code in tasks needs {self.dim} numbers")
        return self
