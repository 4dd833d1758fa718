"""Finds run records and takes from each what a comparison needs."""

from collections.abc import Hashable, Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.store import folders
from bbt_ipt.store.run_record import FORMAT, Ladder, StartAndResult, SubspaceUsed
from bbt_ipt.tuning.methods import MethodRow, row_or_search

_SEARCH_SETTINGS = ("budget", "start", "population", "step_size", "batch_rows", "loss")
_GRADIENT_SETTINGS = ("steps", "learning_rate", "batch_rows", "loss")
FROZEN_BACKWARD_PRICE, TRAINED_BACKWARD_PRICE = 1, 2
"""In forward passes. Through frozen weights a backward pass takes one product a layer; training them takes two."""


def task_type(category: str | None, kind: str | None) -> str:
    """The paper's "cls" type follows the category, where a task has one."""
    is_cls = category.startswith("cls/") if category else kind in ("classification", None)
    return "classification" if is_cls else "other"


class _Cost(BaseModel):
    evaluations: float
    forward_examples: float
    backward_examples: float
    seconds: float
    peak_memory_mb: float


RUNGS = tuple(Ladder.model_fields)
COSTS = tuple(_Cost.model_fields)


class _Model(BaseModel):
    name: str = "unknown model"
    fingerprint: str | None = None
    weights: str | None = None


class _Digests(BaseModel):
    shots_digest: str | None = None
    test_digest: str | None = None


class _Framing(BaseModel):
    kind: str | None = None
    words: tuple[str, ...] | None = None


class ComparedRun(BaseModel):
    """The part of run.json that a comparison reads. Little is required, so that other tools' results can join."""

    task: str
    method: str
    seed: int
    score: float = Field(alias="test_score")
    cost: _Cost
    label: str | None = None
    metric: str | None = None
    category: str | None = None
    model: _Model = _Model()
    rows: _Digests = _Digests()
    framing: _Framing = _Framing()
    config: dict[str, str | bool | int | float | None] = {}
    subspace: SubspaceUsed | None = None
    prompt_length: int | None = None
    init: str | None = None
    dtype: str | None = None
    z: list[float] = []
    history: list[DevCheck] = []
    loss_curve: list[tuple[int, float]] = []
    train_loss: float | None = None
    uncalibrated: StartAndResult | None = None
    majority_score: float | None = None
    test_resamples: list[float] = []
    ladder: Ladder | None = None
    tuned_resamples: list[float] | None = None
    calibration_error: float | None = None
    seen: bool | None = None
    reconstructed_score: float | None = None
    shots_seen_by_msf: int | None = None
    folder: Path = Path()
    name: str = ""
    """The method, with whatever sets this run apart from others of it."""

    @property
    def row(self) -> MethodRow:
        return row_or_search(self.method)

    @property
    def tuned(self) -> float:
        """The score without the readout."""
        return self.ladder.tuned if self.ladder else self.score

    @property
    def kept_start(self) -> bool:
        return self.row.tunes and bool(self.history) and chosen(self.history) == 0

    def rung(self, name: str) -> float | None:
        return self.tuned if name == "tuned" else getattr(self.ladder, name, None)

    def judged(self, on: str) -> tuple[float, list[float]]:
        """The score and its resamples, for "tuned" or for "result"."""
        if on == "tuned":
            return self.tuned, self.tuned_resamples or self.test_resamples
        return self.score, self.test_resamples

    @property
    def task_type(self) -> str:
        return task_type(self.category, self.framing.kind)

    @property
    def shots(self) -> int | str | None:
        return shots if isinstance(shots := self.config.get("shots"), int | str) else None

    def settings(self) -> dict[str, Hashable]:
        """What would make two runs of this method different experiments."""
        keys: tuple[str, ...] = _SEARCH_SETTINGS if self.row.searches else ()
        keys += _GRADIENT_SETTINGS if self.row.needs_model else ()
        keys += self.row.also_uses
        own: dict[str, Hashable] = {
            "subspace": self.subspace and (self.subspace.checksum, self.subspace.dim),
            "prompt_length": self.prompt_length,
            "init": self.init,
            "dtype": self.dtype,
            "tune": self.config.get("tune") or "prompt",
            "readout": bool(self.config.get("readout")) if self.framing.kind == "classification" else None,
            "probe": self.model.name if self.row.needs == "encoder" else None,
        }
        return own | {
            key: self.config.get(key)
            for key in (*keys, "calibrate", "template", "instruction", "max_tokens", "sentence_model", "layers")
        }

    def priced(self, spent: dict[str, float]) -> float:
        price = TRAINED_BACKWARD_PRICE if self.row.trains_weights else FROZEN_BACKWARD_PRICE
        return spent["forward_examples"] + price * spent["backward_examples"]


def find_runs(roots: Sequence[str | Path]) -> tuple[list[ComparedRun], list[str]]:
    """The finished runs, and a line for each that is unfinished or damaged."""
    paths: dict[Path, Path] = {}
    unread = []
    for root in map(Path, roots):
        if not root.exists():
            raise BbtIptError(f"There is no folder {root}. Check the path.")
        for path in [root] if root.is_file() else sorted(root.rglob(folders.RUN_RECORD)):
            paths.setdefault(path.resolve(), path)
        started = (config.parent for config in sorted(root.rglob(folders.CONFIG)))
        unfinished = (f for f in started if folders.is_unfinished(f) and not (f / folders.RUN_RECORD).is_file())
        unread += [f"{folder} is not finished, and is left out." for folder in unfinished]
    results = []
    for path in paths.values():
        try:
            results.append(files.read_record(path, ComparedRun, FORMAT).model_copy(update={"folder": path.parent}))
        except BbtIptError as error:
            unread.append(str(error))
    if not results:
        cause = unread[0] if unread else "Give the folders that `ist`, `baseline` or `sweep` wrote."
        raise BbtIptError(f"Found no finished run under {', '.join(map(str, roots))}. {cause}")
    return results, unread
