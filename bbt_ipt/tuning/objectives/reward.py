"""A reward as a loss: what an answer gains over the untuned one, less the harm that it does."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.records import Generated
from bbt_ipt.measures.harm import HARMED, harm_of, is_heavy
from bbt_ipt.tasks.ordinary import right_word
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.objectives.base import Objective, Values
from bbt_ipt.tuning.predictors import generate
from bbt_ipt.tuning.rewards.calling import Rewards, mean_reward
from bbt_ipt.tuning.rewards.scale import Scale

_PRICE_OF_HARM = 0.2
_PRICE_ON_ORDINARY_QUESTIONS = 1.0
"""They are few, and stand for all that the model knows."""
_FEWEST_TO_MEET = 10
_SHARE_THAT_NEARLY_MEETS = 0.85
_HARM_THAT_IS_NONE = 0.03
_SHARE_OF_FACTS_THAT_MAY_GO = 0.15


class _Outcome(NamedTuple):
    share_met: float
    """Of the prompts, those on which it passed every check."""
    harm: float
    is_heavy: bool
    facts_lost: float
    """The share of the watched questions whose answers are harmed."""


@dataclass(frozen=True, kw_only=True)
class RewardObjective(Objective):
    """The detail is each reward's part of the loss. The untuned model's loss is 0."""

    rewards: Rewards
    guards: bool = True
    _untuned: dict[Row, tuple[str, np.ndarray]] = field(default_factory=dict)
    _outcomes: list[_Outcome] = field(default_factory=list)
    """Of each candidate that has answered many prompts."""
    _values_of_candidates: defaultdict[int, set[float]] = field(default_factory=lambda: defaultdict(set))
    """For each reward. Drafts don't count: no point of the search gave them."""

    counts_answers = True

    @cached_property
    def _scale(self) -> Scale:
        return Scale(self.rewards.are_built_in)

    def evaluate(self, backend: Backend, candidates: Adaptation, rows: FramedRows) -> Values:
        made = generate(backend, candidates, rows)
        apart = np.array([self.rewards.apart(rows.rows, answers) for answers in made])
        is_untuned = len(candidates) == 1 and candidates.changes_nothing
        if is_untuned:
            self._remember(rows, made[0], apart[0])
        self.know_untuned(backend, candidates, rows)
        self._scale.see(apart, is_untuned)
        for reward, given in enumerate(np.moveaxis(apart, -1, 0)):
            self._values_of_candidates[reward].update(given[~np.isnan(given)].tolist())
        harms = self._harms(rows.rows, made)
        is_own = np.array([bool(row.columns) for row in rows.rows])
        if is_own.sum() >= _FEWEST_TO_MEET:
            self._outcomes.extend(
                self._outcome(values, harm, is_own) for values, harm in zip(apart, harms, strict=True)
            )
        detail = -self._worth(rows.rows, apart, harms) * apart.shape[2]
        return Values(detail.mean((1, 2)), detail)

    def _outcome(self, values: np.ndarray, harms: np.ndarray, is_own: np.ndarray) -> _Outcome:
        to_facts = harms[~is_own]
        heavy = is_heavy(to_facts.tolist(), harms[is_own].tolist())
        facts_lost = np.sum(to_facts >= HARMED) / max(1, len(to_facts))
        return _Outcome(self._scale.share_met(values), float(harms.mean()), heavy, facts_lost)

    @property
    def is_met(self) -> bool:
        return bool(self._passing(1.0))

    @property
    def is_nearly_met(self) -> bool:
        """What is left is then work for an optimizer, and no reason to try whole styles."""
        outcomes = self._passing(_SHARE_THAT_NEARLY_MEETS)
        return any(outcome.facts_lost <= _SHARE_OF_FACTS_THAT_MAY_GO for outcome in outcomes)

    def is_solved(self, lowest_loss: float) -> bool:
        return any(outcome.harm < _HARM_THAT_IS_NONE for outcome in self._passing(1.0))

    def _passing(self, share: float) -> list[_Outcome]:
        """A run does not stop at a point whose harm its own report would call heavy."""
        if min(self.rewards.weights) <= 0:
            return []
        bearable = (outcome for outcome in self._outcomes if outcome.harm < HARMED and not outcome.is_heavy)
        return [outcome for outcome in bearable if outcome.share_met >= share]

    def know_untuned(self, backend: Backend, like: Adaptation, rows: FramedRows) -> None:
        new = rows.take([number for number, row in enumerate(rows.rows) if row not in self._untuned])
        if len(new):
            (answers,) = generate(backend, like.untouched(), new)
            self._remember(new, answers, self.rewards.apart(new.rows, answers))

    def worth(self, rows: Sequence[Row], answers: Sequence[Generated]) -> np.ndarray:
        """Of answers that come from no evaluation, such as drafts and samples. Higher is better."""
        apart = self.rewards.apart(rows, answers)[None]
        self._scale.see(apart)
        return self._worth(rows, apart, self._harms(rows, [answers]))[0].sum(1)

    def worth_of_texts(self, rows: Sequence[Row], texts: Sequence[str]) -> np.ndarray:
        """They are not generated, so they cost nothing of the budget."""
        return self.worth(rows, list(map(Generated.of_text, texts)))

    def _harms(self, rows: Sequence[Row], made: Sequence[Sequence[Generated]]) -> np.ndarray:
        """[K, N]"""
        harms = np.zeros((len(made), len(rows)))
        for number, answers in enumerate(made) if self.guards else ():
            for place, (answer, row) in enumerate(zip(answers, rows, strict=True)):
                untuned, _ = self._untuned[row]
                harms[number, place] = harm_of(answer.text, row.text, untuned, right_word(row.text)).amount
        return harms

    def _worth(self, rows: Sequence[Row], apart: np.ndarray, harms: np.ndarray) -> np.ndarray:
        """[K, N, rewards]. A gain counts only as far as the answer is unharmed, so a ruined one never wins."""
        weights = np.array(self.rewards.weights) / (np.abs(self.rewards.weights).sum() or 1)
        before = np.array([self._untuned[row][1] for row in rows])
        gains = (self._levels(apart) - self._levels(before)) * weights
        prices = np.array([_PRICE_OF_HARM if row.columns else _PRICE_ON_ORDINARY_QUESTIONS for row in rows])
        return np.minimum(gains, gains * (1 - harms[..., None])) - (prices * harms)[..., None] / len(weights)

    def _levels(self, apart: np.ndarray) -> np.ndarray:
        """An answer should pass all of several built-in checks, so half of each one's credit waits for the others."""
        scaled = self._scale.of(apart)
        are_alike = len(set(self.rewards.weights)) == 1 and self.rewards.weights[0] > 0
        if len(self.rewards.weights) == 1 or not (are_alike and self.rewards.are_built_in.all()):
            return scaled
        return (scaled + (scaled == 1).all(-1, keepdims=True)) / 2

    def dev_score(self, backend: Backend, candidate: Adaptation, rows: FramedRows) -> float:
        (answers,) = generate(backend, candidate, rows)
        return mean_reward(self.rewards.total(self.rewards.apart(rows.rows, answers)))

    def unmoved(self) -> dict[str, float]:
        """A built-in reward that is always met is not listed."""
        return {
            self.rewards.names[reward]: min(seen, default=np.nan)
            for reward, seen in self._values_of_candidates.items()
            if len(seen) <= 1 and not (self.rewards.are_built_in[reward] and seen == {1.0})
        }

    def _remember(self, rows: FramedRows, answers: Sequence[Generated], apart: np.ndarray) -> None:
        self._scale.see(apart, are_untuned=True)
        for row, answer, values in zip(rows.rows, answers, apart, strict=True):
            self._untuned.setdefault(row, (answer.text, values))
