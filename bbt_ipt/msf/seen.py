"""What MSF is handed for either kind of subspace, and what it hands back."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core import files
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.msf_settings import Recipe
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.subspaces.record import TrainingCheck
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.objectives.likelihood import CrossEntropy


@dataclass(frozen=True)
class SeenTask:
    name: str
    category: str
    metric: str
    train: FramedRows
    dev: FramedRows

    def evaluator(self, model: FrozenModel, recipe: Recipe, meter: Meter) -> Evaluator:
        centring = recipe.centring if self.train.framing.kind == "classification" else 0
        return Evaluator(
            backend=LocalBackend(model),
            train=self.train,
            dev=self.dev,
            objective=CrossEntropy(self.metric, centring),
            meter=meter,
        )


def default_kept_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BBT_IPT_CACHE") or caches / "bbt-ipt") / "prompts"


class Learned(NamedTuple):
    arrays: files.Arrays
    history: list[TrainingCheck]
    by_task: list[dict[str, Any]]
    """Each task's code and dev scores, by the names in `TrainingTask`."""
