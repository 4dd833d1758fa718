"""Finds run records and takes from each what a comparison needs."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.measures.selection import DevCheck
from bbt_ipt.store import folders, migration
from bbt_ipt.store.findings import HarmFound
from bbt_ipt.store.run_record import Ladder, StartAndResult, SubspaceUsed
from bbt_ipt.tuning.methods import MethodRow, row_or_search

_NOT_MARKS = {"method", "seed", "shots", "test_rows", "dim", "probe_model", "measure", "start", "reward_timeout"}
"""Settings that a comparison tells apart in other ways."""
FROZEN_BACKWARD_PRICE = 1
TRAINED_BACKWARD_PRICE = 2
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
    source: dict[str, Any] | None = None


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
    config: dict[str, Any] = {}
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
    chose_its_start: bool = Field(False, alias="kept_start")
    harm: HarmFound | None = None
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
        return self.row.tunes and self.chose_its_start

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
        given = {key: str(value) if isinstance(value, list | dict) else value for key, value in self.config.items()}
        writes = self.framing.kind == "generation"
        usual_start = "codes" if writes else "centre"
        return {key: given.get(key) for key in self.row.settings.model_fields if key not in _NOT_MARKS} | {
            "subspace": self.subspace and (self.subspace.checksum, self.subspace.dim - self.subspace.measured_dim),
            "prompt_length": self.prompt_length,
            "init": self.init,
            "start": None if given.get("start") == usual_start else given.get("start"),
            "measure": False if writes and given.get("measure") is False else None,
            "dtype": self.dtype,
            "readout": bool(self.config.get("readout")) if self.framing.kind == "classification" else None,
            "probe": self.model.name if self.row.needs == "encoder" else None,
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
            if not folders.is_set_aside(path.relative_to(root)):
                paths.setdefault(path.resolve(), path)
        started = (config.parent for config in sorted(root.rglob(folders.CONFIG)))
        unfinished = (f for f in started if folders.is_unfinished(f) and not (f / folders.RUN_RECORD).is_file())
        unread += [f"{folder} is not finished, and is left out." for folder in unfinished]
    results = []
    for path in paths.values():
        try:
            document = migration.run(files.read_json(path, migration.RUN_FORMAT))
            results.append(files.validated(path, ComparedRun, document).model_copy(update={"folder": path.parent}))
        except BbtIptError as error:
            unread.append(str(error))
    if not results:
        cause = unread[0] if unread else "Give the folders that `ist`, `baseline` or `sweep` wrote."
        raise BbtIptError(f"Found no finished run under {', '.join(map(str, roots))}. {cause}")
    return results, unread
