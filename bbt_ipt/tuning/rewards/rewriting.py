"""Joins drafts into the rewrite of a model's answers that a reward likes best."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bbt_ipt.core.records import Generated
from bbt_ipt.tuning.rewards.drafts import Draft, first_sentence

_MOST_DRAFTS_JOINED = 3
_SEQUEL = " and so on"

Worth = Callable[[Sequence[str]], np.ndarray]
"""Takes a text for each answer, once or many times over, and gives what the reward makes of each."""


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


def best_rewrite(drafts: Sequence[Draft], answers: Sequence[Generated], worth: Worth) -> tuple[Rewrite, float]:
    """Adds the draft that gains most on these few answers, again and again. Their worth comes with it."""
    best = Rewrite()
    by_answer = worth([answer.text for answer in answers])
    for _ in range(_MOST_DRAFTS_JOINED):
        tried = [Rewrite((*best.steps, draft)) for draft in drafts]
        values = worth([rewrite.of(answer).text for rewrite in tried for answer in answers]).reshape(len(tried), -1)
        # A further draft that helps a single answer is likely a quirk of the reward, and would change every answer.
        fewest_helped = min(2, len(answers)) if best.steps else 1
        totals = np.where((values > by_answer).sum(1) >= fewest_helped, values.sum(1), -np.inf)
        if totals.max() <= by_answer.sum():
            break
        best = tried[totals.argmax()]
        by_answer = values[totals.argmax()]
    return best, float(by_answer.sum())
