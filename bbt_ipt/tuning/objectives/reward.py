"""A reward as a loss, guarded so that an answer can't win by ceasing to be one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.records import Generated
from bbt_ipt.measures import content
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.objectives.base import Objective, Values
from bbt_ipt.tuning.predictors import generate
from bbt_ipt.tuning.rewards.calling import Rewards

_TIE_BREAK = 0.02
"""Among answers with one reward, those that keep their content come first."""
_FEWEST_TO_MEET = 10


@dataclass
class _Seen:
    """Of all candidates' answers so far: each reward's extremes, and whether one candidate has met them all."""

    lowest: Any = np.nan
    highest: Any = np.nan
    is_met: bool = False


@dataclass(frozen=True, kw_only=True)
class RewardObjective(Objective):
    """The detail is each reward's part of the loss."""

    rewards: Rewards
    guards: bool = True
    _untuned: dict[Row, tuple[str, np.ndarray]] = field(default_factory=dict)
    _seen: _Seen = field(default_factory=_Seen)
    counts_answers = True

    def evaluate(self, backend: Backend, candidates: Adaptation, rows: FramedRows) -> Values:
        made = generate(backend, candidates, rows)
        apart = np.array([self.rewards.apart(rows.rows, answers) for answers in made])
        self._seen.lowest = np.fmin(self._seen.lowest, np.fmin.reduce(apart, (0, 1)))
        self._seen.highest = np.fmax(self._seen.highest, np.fmax.reduce(apart, (0, 1)))
        if len(candidates) == 1 and candidates.changes_nothing:
            self._remember(rows, made[0], apart[0])
        self.know_untuned(backend, candidates, rows)
        detail = -self.guarded(rows.rows, made, apart) * apart.shape[2]
        if len(rows) >= _FEWEST_TO_MEET:
            meets = (np.isnan(apart) | ((apart == 1) & (detail < 0))).all(2) & ~np.isnan(apart).all(2)
            self._seen.is_met |= bool(meets.all(1).any())
        return Values(detail.mean((1, 2)), detail)

    def is_solved(self, lowest_loss: float) -> bool:
        """If the rewards look like checks, from 0 to 1, and one candidate has passed them all on many prompts."""
        are_checks = not (np.any(self._seen.lowest < 0) or np.any(self._seen.highest > 1))
        return self._seen.is_met and are_checks and min(self.rewards.weights) > 0

    def know_untuned(self, backend: Backend, like: Adaptation, rows: FramedRows) -> None:
        new = rows.take([number for number, row in enumerate(rows.rows) if row not in self._untuned])
        if self.guards and len(new):
            (answers,) = generate(backend, like.untouched(), new)
            self._remember(new, answers, self.rewards.apart(new.rows, answers))

    def guarded(self, rows: Sequence[Row], made: Sequence[Sequence[Generated]], apart: np.ndarray) -> np.ndarray:
        """[K, N, rewards], weighted. What an answer gains over a poor one counts only as far as it is an answer."""
        values = np.nan_to_num(apart * self.rewards.weights)
        if not self.guards:
            return values
        texts, untuned = zip(*(self._untuned[row] for row in rows), strict=True)
        credits = np.array(
            [
                [content.credit(a.text, row.text, text) for a, row, text in zip(answers, rows, texts, strict=True)]
                for answers in made
            ]
        )[..., None]
        floor = np.minimum(0, np.nan_to_num(np.array(untuned) * self.rewards.weights))
        return np.minimum(values, floor + credits * (values - floor)) - _TIE_BREAK * (1 - credits) / values.shape[2]

    def score_generated(self, answers: Sequence[Generated], rows: FramedRows) -> float:
        return float(self.rewards.total(self.rewards.apart(rows.rows, answers)).mean())

    def unmoved(self) -> dict[str, float]:
        """The rewards that gave one and the same value to every answer so far, with that value."""
        return {
            name: float(low)
            for name, low, high in zip(self.rewards.names, self._seen.lowest, self._seen.highest, strict=True)
            if not low < high
        }

    def _remember(self, rows: FramedRows, answers: Sequence[Generated], apart: np.ndarray) -> None:
        for row, answer, values in zip(rows.rows, answers, apart, strict=True):
            self._untuned.setdefault(row, (answer.text, values))
