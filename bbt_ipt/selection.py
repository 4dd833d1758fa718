"""The one rule by which every method picks its result on dev."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Check:
    """One point, judged on dev, with what had been spent by then. A run's history is a list of these."""

    dev_loss: float
    dev_score: float
    train_loss: float | None = None
    calibration: dict[str, Any] | None = None
    spent: dict[str, float] = field(default_factory=dict)
    z: list[float] | None = None
    rate: float | None = None
    step: int | None = None


def chosen(history: Sequence[Check]) -> int:
    """The lowest dev loss among the points whose dev score is at least the start's.

    On a few dozen rows the score moves in coarse steps, so the loss ranks and the score only guards.
    """
    allowed = (n for n, check in enumerate(history) if check.dev_score >= history[0].dev_score)
    return min(allowed, key=lambda n: history[n].dev_loss)
