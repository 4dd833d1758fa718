"""The one rule by which every method picks its result on dev."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.measures.losses import Loss

_COOLINGS = 2.0 ** -np.arange(0, 4.5, 0.5)


@dataclass
class DevCheck:
    """One point, judged on dev, with what had been spent by then. A run's history is a list of these."""

    dev_loss: float
    dev_score: float
    train_loss: float | None = None
    calibration: Calibration | None = None
    spent: dict[str, float] = field(default_factory=dict)
    z: list[float] | None = None
    rate: float | None = None
    step: int | None = None
    score_guards: bool = True
    """Whether a result must score as well as the start. A soft score of written answers never guards:
    an untuned answer can share more words with an example than a reworded one in the right form does."""


def dev_loss(loss: Loss, scores: np.ndarray, targets: np.ndarray) -> float:
    """The loss at the best of a few temperatures from 1 to 16.

    Fitting a few rows makes a prompt too sure of itself. At face value it would lose to a start that
    knows nothing, though it ranks the answers better.
    """
    coolings = _COOLINGS if scores.shape[-1] > 1 else _COOLINGS[:1]
    return float(loss(coolings[:, None, None] * scores, targets)[0].min())


def chosen(history: Sequence[DevCheck]) -> int:
    """The lowest dev loss among the points whose dev score is at least the start's.

    On a few dozen rows the score moves in coarse steps, so the loss ranks and the score only guards.
    """
    floor = history[0].dev_score if history[0].score_guards else -np.inf
    allowed = (n for n, check in enumerate(history) if check.dev_score >= floor)
    return min(allowed, key=lambda n: history[n].dev_loss)
