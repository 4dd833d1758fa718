"""What a method offers."""

from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core.run_settings import Descending
from bbt_ipt.core.settings import GRADIENT_BATCH_ROWS, GRADIENT_STEPS
from bbt_ipt.store.runs import Solution
from bbt_ipt.tuning.predictors import ModelPredictor, Predictor
from bbt_ipt.tuning.trial import Fit, Trial

OwnTrial = TypeVar("OwnTrial", bound=Trial)
TYPICAL_DEV_CHECKS = 6
FROZEN_STEP_PASSES = 2.3
"""A forward and a backward pass through frozen weights, in forward passes."""


class RowTotals(NamedTuple):
    """That a point is judged on."""

    train: int
    dev: int
    rotate: bool = False
    test: int = 0
    """For a method whose predictions cost more than one pass."""


class Method(ABC, Generic[OwnTrial]):
    @abstractmethod
    def fit(self, trial: OwnTrial) -> Fit: ...

    def load(self, solution: Solution, source: ModelSource) -> Predictor:
        """What the method found, without the readout."""
        return ModelPredictor(source.backend, solution.adaptation, solution.calibration)

    def passes(self, settings: Any, rows: RowTotals) -> float:
        """About how many forward passes of one row `fit` takes."""
        return rows.train + rows.dev


def descent_passes(
    settings: Descending, rows: RowTotals, *, rates: int, step_passes: float, steps: int = GRADIENT_STEPS
) -> float:
    batch = min(rows.train, settings.batch_rows or GRADIENT_BATCH_ROWS)
    steps = (1 if settings.learning_rate else rates) * (settings.steps or steps)
    return TYPICAL_DEV_CHECKS * (rows.train + (rows.dev or rows.train)) + steps * batch * step_passes
