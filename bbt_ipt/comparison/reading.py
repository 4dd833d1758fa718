"""Finds run records and takes from each what a comparison needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bbt_ipt import files, folders, runs
from bbt_ipt.errors import BbtIptError
from bbt_ipt.settings import BASELINES, GRADIENT_METHODS

COSTS = ("evaluations", "forward_examples", "backward_examples", "seconds", "peak_memory_mb")
_SEARCH_SETTINGS = ("budget", "start", "population", "step_size", "batch_rows", "loss")
_GRADIENT_SETTINGS = ("steps", "learning_rate", "batch_rows", "loss")


def task_type(category: str | None, kind: str | None) -> str:
    """The paper's "cls" type follows the category, where a task has one."""
    is_cls = category.startswith("cls/") if category else kind in ("classification", None)
    return "classification" if is_cls else "other"


@dataclass
class Result:
    folder: Path
    record: dict[str, Any]
    task: str
    method: str
    seed: int
    score: float
    cost: dict[str, float]
    name: str = ""
    """The method, with whatever sets this run apart from others of it."""

    def get(self, *path: str) -> Any:
        value: Any = self.record
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @property
    def task_type(self) -> str:
        return task_type(self.get("category"), self.get("framing", "kind"))

    def settings(self) -> dict[str, Any]:
        """What would make two runs of this method different experiments."""
        keys: tuple[str, ...] = _SEARCH_SETTINGS if self.method not in BASELINES else ()
        keys += _GRADIENT_SETTINGS if self.method in GRADIENT_METHODS else ()
        subspace = self.get("subspace")
        own = {
            "subspace": subspace and (subspace["checksum"], subspace["dim"]),
            "prompt_length": self.get("prompt_length"),
            "init": self.get("init"),
            "probe": self.get("model", "name") if self.method == "embedding-probe" else None,
        }
        return own | {key: self.get("config", key) for key in (*keys, "calibrate", "template", "max_tokens")}


def backward_price(method: str) -> int:
    """In forward passes. Through frozen weights it takes one product a layer; training them takes two."""
    return 2 if method == "fine-tuning" else 1


def priced(method: str, spent: dict[str, float]) -> float:
    return spent["forward_examples"] + backward_price(method) * spent["backward_examples"]


def _read(path: Path) -> Result:
    record = files.read_json(path, runs.FORMAT)
    with files.reading(path):
        cost = {name: float(record["cost"][name]) for name in COSTS}
        identity = str(record["task"]), str(record["method"]), int(record["seed"])
        result = Result(path.parent, record, *identity, float(record["test_score"]), cost)
        result.settings()
    return result


def find_runs(roots: Sequence[str | Path]) -> tuple[list[Result], list[str]]:
    """The finished runs, and a line for each that is unfinished or damaged."""
    paths: dict[Path, Path] = {}
    unread = []
    for root in map(Path, roots):
        if not root.exists():
            raise BbtIptError(f"There is no folder {root}. Check the path.")
        for path in [root] if root.is_file() else sorted(root.rglob(runs.RECORD)):
            paths.setdefault(path.resolve(), path)
        started = (config.parent for config in sorted(root.rglob(folders.CONFIG)))
        unfinished = (f for f in started if (f / folders.WORK).is_dir() and not (f / runs.RECORD).is_file())
        unread += [f"{folder} is not finished, and is left out." for folder in unfinished]
    results = []
    for path in paths.values():
        try:
            results.append(_read(path))
        except BbtIptError as error:
            unread.append(str(error))
    if not results:
        cause = unread[0] if unread else "Give the folders that `ist`, `baseline` or `sweep` wrote."
        raise BbtIptError(f"Found no finished run under {', '.join(map(str, roots))}. {cause}")
    return results, unread
