"""What an objective offers: a loss for each of K candidates on N rows, and optionally the detail behind it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.measures import metrics
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.predictors import generate

_SOLVED_LOSS = 0.03
"""In nats a token."""


class Values(NamedTuple):
    losses: np.ndarray
    """[K]"""
    detail: np.ndarray | None = None
    """[K, N, C]: numbers that are nearer to linear in z than the loss is. The surrogate models these."""


@dataclass(frozen=True)
class Objective(ABC):
    metric: str
    centring: float = 0.0
    """The share of each label's bias that the loss overlooks."""
    user_metric: metrics.Metric | None = None
    """It stands in for the metric on train and dev rows."""
    has_prior: ClassVar[bool] = True
    """Whether the loss is in nats, so that a Gaussian prior on z can be added to it."""
    detail_is_log_probs: ClassVar[bool] = False
    counts_answers: ClassVar[bool] = False
    """Whether the budget is in generated answers, and not in evaluations."""

    @abstractmethod
    def evaluate(self, backend: Backend, candidates: Adaptation, rows: FramedRows) -> Values: ...

    def loss_of_detail(self, detail: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A smooth loss of detail [..., N, C], and its gradient. By default it is the mean."""
        return detail.mean((-2, -1)), np.full_like(detail, 1 / math.prod(detail.shape[-2:]))

    def dev_loss(self, backend: Backend, candidate: Adaptation, rows: FramedRows, logits: np.ndarray | None) -> float:
        """What ranks the points that are checked on dev. `logits` are calibrated; generation has none."""
        return float(self.evaluate(backend, candidate, rows).losses[0])

    def is_solved(self, lowest_loss: float) -> bool:
        """Whether a search for generated text has nothing left to find."""
        return self.detail_is_log_probs and lowest_loss < _SOLVED_LOSS

    def dev_score(self, backend: Backend, candidate: Adaptation, rows: FramedRows) -> float:
        """For generation."""
        return self.score([answer.text for answer in generate(backend, candidate, rows)[0]], rows)

    def unmoved(self) -> dict[str, float]:
        """The parts of the objective that no candidate has changed, each with its one value."""
        return {}

    def score(self, predictions: list[str], rows: FramedRows) -> float:
        if self.user_metric is None:
            return metrics.measure(self.metric, predictions, rows.accepted)
        score = self.user_metric(predictions, rows.accepted)
        if isinstance(score, str) or not hasattr(score, "__float__") or np.size(score) != 1 or not math.isfinite(score):
            raise BbtIptError(f"The score function returned {repr(score)[:40]}. It must return a finite number.")
        return float(score)
