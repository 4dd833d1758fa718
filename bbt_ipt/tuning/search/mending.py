"""Finds the mix of learned codes that makes some examples likeliest, by the tokens that each code mends.

A code that is half of the answer can have a worse loss than none, because it is sure of the wrong other half.
So its promise is what it mends, whatever it breaks: its partner will mend that.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from bbt_ipt.tuning.search.budget import OutOfBudget
from bbt_ipt.tuning.search.race import Mix, joined

_TRIED_IN_A_ROUND = 5
_MOST_ROUNDS = 4
_LEAST_GAIN = 0.03
"""For one more code, in nats a token."""


class Mended(NamedTuple):
    mix: Mix
    runners_up: list[int]


def mend(slots: Sequence[str], judge: Callable[[Sequence[Mix]], np.ndarray]) -> Mended:
    """`judge` gives each mix's loss at every token. It may raise OutOfBudget."""
    best: Mix = frozenset()
    promising: list[int] = []
    with suppress(OutOfBudget):
        singles = [frozenset({code}) for code in range(len(slots))]
        known = dict(zip([best, *singles], judge([best, *singles]), strict=True))

        def cost(mix: Mix) -> float:
            return known[mix].mean() + _LEAST_GAIN * len(mix)

        grown = best
        for _ in range(_MOST_ROUNDS):
            promises = [np.maximum(known[grown] - known[single], 0).sum() for single in singles]
            ranked = [int(code) for code in np.argsort(promises, kind="stable")[::-1] if code not in grown]
            promising = ranked[:_TRIED_IN_A_ROUND]
            tried = [joined(grown, [code], slots) for code in promising]
            new = [mix for mix in tried if mix not in known]
            if new:
                known.update(zip(new, judge(new), strict=True))
            winner = min([best, *tried], key=cost)
            if winner != best:
                best = grown = winner
            elif tried and not grown:  # no code helps alone, and the most promising still may with a partner
                grown = tried[0]
            else:
                break
    return Mended(best, [code for code in promising if code not in best])
