"""Joins drafts into the rewrite of a model's answers that a reward likes best."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bbt_ipt.core.records import Generated
from bbt_ipt.measures.content import first_sentence
from bbt_ipt.tuning.rewards.drafts import Draft

_MOST_DRAFTS_JOINED = 3
_FIRST_ANSWERS = 3
_FINALISTS = 6
_LEAST_SHARE_HELPED = 0.35
_SEQUEL = " and so on"

Worth = Callable[[Sequence[int], Sequence[str]], np.ndarray]
"""Takes the numbers of some answers and a text in place of each, and gives what the reward makes of those."""


class Rewritten(NamedTuple):
    text: str
    is_unfinished: bool


class Rewrite(NamedTuple):
    steps: tuple[Draft, ...] = ()

    def of(self, answer: Generated) -> Rewritten:
        """A cut answer keeps its length, unless the rewrite needs its end. One sentence is then left."""
        if not answer.cut:
            return Rewritten(self._applied(answer.text), False)
        if self._leaves_the_end_open(answer.text):
            return Rewritten(self._applied(answer.text), True)
        return Rewritten(self._applied(first_sentence(answer.text)), False)

    def _leaves_the_end_open(self, text: str) -> bool:
        return self._applied(text + _SEQUEL).lower().endswith(_SEQUEL)

    def _applied(self, text: str) -> str:
        for draft in self.steps:
            text = draft(text)
        return text


class Choice(NamedTuple):
    rewrite: Rewrite
    before: np.ndarray
    after: np.ndarray
    """Each answer's worth, once it is rewritten."""


def best_rewrite(drafts: Sequence[Draft], answers: Sequence[Generated], worth: Worth) -> Choice:
    """Adds the draft that gains most, again and again."""

    def values_of(rewrites: Sequence[Rewrite], count: int) -> np.ndarray:
        texts = [rewrite.of(answer).text for rewrite in rewrites for answer in answers[:count]]
        return worth([*range(count)] * len(rewrites), texts).reshape(len(rewrites), count)

    best = Rewrite()
    before = worth(range(len(answers)), [answer.text for answer in answers])
    by_answer = before
    for _ in range(_MOST_DRAFTS_JOINED):
        # A reward may be slow, so only the drafts that do well on a few answers are tried on all.
        tried = [Rewrite((*best.steps, draft)) for draft in drafts]
        on_a_few = values_of(tried, min(_FIRST_ANSWERS, len(answers))).sum(1)
        finalists = [tried[number] for number in np.argsort(-on_a_few, kind="stable")[:_FINALISTS]]
        values = values_of(finalists, len(answers))
        winner = int(values.sum(1).argmax())
        # A draft that helps few answers is likely a quirk of the reward, and would change every answer.
        helps_many = np.mean(values[winner] > by_answer) >= _LEAST_SHARE_HELPED
        if not helps_many or values[winner].sum() <= by_answer.sum():
            break
        best = finalists[winner]
        by_answer = values[winner]
    return Choice(best, before, by_answer)
