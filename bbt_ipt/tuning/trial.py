"""What a method is handed, and what it hands back. No trial holds a test row."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.records import ModelInfo
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.optimizers.protocol import Optimizer, Problem
from bbt_ipt.store.runs import Run, Solution
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.search.budget import Budget
from bbt_ipt.tuning.search.state import Callback

IsFutile = Callable[[Solution], bool]
"""Whether a search that has come so far can add nothing to the readout."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    settings: Any
    """Of the class that the method's row names."""
    train: FramedRows
    dev: FramedRows
    metric: str
    meter: Meter
    info: ModelInfo


@dataclass(frozen=True, kw_only=True)
class EncoderTrial(Trial):
    """For a method that reads sentence embeddings, and no language model."""

    encoder: SentenceEncoder


@dataclass(frozen=True, kw_only=True)
class ForwardTrial(Trial):
    """It has a backend and no model, so a method that takes it can't use a gradient."""

    evaluator: Evaluator
    prompt_length: int
    learned: Subspace | None
    """The learned subspace, if there is one for this model."""
    make_optimizer: Callable[[Problem], Optimizer]
    init: Run | None
    """The run to go on from."""
    callback: Callback | None = None
    is_futile: IsFutile | None = None
    kind: str | None = None
    """Of the subspace, for a method that searches one."""
    measuring: FramedRows | None = None
    """The rows that directions are first measured from. They are not among `train`, which weighs those directions."""
    every_row: FramedRows | None = None
    """All that are no test rows. Once the choice is made, the directions are measured again from these."""
    is_over: Callable[[], bool] = bool
    """Whether the user wants the search to end now."""

    def new_budget(self) -> Budget:
        in_answers = self.evaluator.objective.counts_answers
        judged_rows = len(self.evaluator.train)
        return Budget(
            self.settings.budget, self.meter, in_answers=in_answers, judged_rows=judged_rows, is_over=self.is_over
        )


@dataclass(frozen=True, kw_only=True)
class GradientTrial(ForwardTrial):
    model: FrozenModel
    checkpoint: Path | None
    """Without one, the run can't be resumed."""


@dataclass(frozen=True, kw_only=True)
class Fit:
    history: list[DevCheck]
    start: Solution
    result: Solution
    """The very same object as `start`, if that was kept."""
    start_check: int = 0
    """The start's place in the history."""
    subspace: Subspace | None = None
    lowest_loss: float = math.inf
    """Of the points that were evaluated and never checked on dev."""
    loss_curve: list[tuple[int, float]] | None = None
    low_precision: bool = False
    """Whether products in low precision may have steered it."""
    was_futile: bool = False
    was_cut_short: bool = False
    """By the clock, or by the user."""
    trained_on_dev: bool = False
    was_refitted: bool = False
    """On the dev rows too, after those had chosen."""


def chosen_solutions(
    history: list[DevCheck], start: Adaptation, result: Adaptation, start_check: int = 0
) -> tuple[Solution, Solution]:
    """The start and the point chosen on dev, each with its calibration."""
    first = Solution(start, history[start_check].calibration)
    best = chosen(history)
    return first, Solution(result, history[best].calibration) if best != start_check else first
