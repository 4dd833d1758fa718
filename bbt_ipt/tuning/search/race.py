"""Finds the mix of learned codes that suits a task: a race on a few rows, then crosses of its winners.

Codes are learned to add up, and a reward seldom pays for a part of a behaviour. So whole codes are tried first, and
only then does an optimizer move between them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import combinations

import numpy as np

from bbt_ipt.core.progress import track
from bbt_ipt.tuning.search.budget import OutOfBudget

Mix = frozenset[int]
Judge = Callable[[Sequence[Mix], Sequence[int]], np.ndarray]
"""(mixes, row numbers) -> each one's loss by row and part [K, N, C]. It may raise OutOfBudget."""

_ROWS = (2, 6, 16)
_SURVIVORS = (12, 4, 3)
_MOST_ROUNDS = 6
COST_OF_A_CODE = 0.01
_MOST_GAMBLES = 4
_WILD_MIXES = 96
_CODES_IN_A_WILD_MIX = 3


def joined(mix: Mix, codes: Iterable[int], slots: Sequence[str]) -> Mix:
    """Each new code takes the place of any other in its slot."""
    for code in codes:
        mix = frozenset({code, *(other for other in mix if slots[other] != slots[code])})
    return mix


class Race:
    def __init__(
        self,
        slots: Sequence[str],
        rows: int,
        judge: Judge,
        seed: int,
        last_rows: Sequence[int] = (),
        costs: Sequence[float] = (),
    ) -> None:
        """Codes with the same slot, such as two ways to open an answer, replace each other.

        `last_rows` lie beyond `rows`, and are added for each round's finalists. `costs` is what each code must earn.
        """
        self._costs = costs or [COST_OF_A_CODE] * len(slots)
        self._last_rows = last_rows
        self._slots = slots
        self._rows = rows
        self._judge = judge
        self._generator = np.random.default_rng([seed, 3])
        self._known: dict[tuple[Mix, int], np.ndarray] = {}
        self._gambles = 0
        self.best: Mix = frozenset()
        self.ranking = list(range(len(slots)))
        """The codes, by how well each did in the last round that it ran in."""

    def run(self, later_entrants: int | None, is_solved: Callable[[], bool] = bool) -> Mix:
        """After the first round, only so many codes run again."""
        with suppress(OutOfBudget), track("Racing the learned codes"):
            for number in range(_MOST_ROUNDS):
                codes = dict.fromkeys([*self.ranking[: later_entrants if number else None], *self.best])
                if not self._round({self._toggled(self.best, code): code for code in codes}, _ROWS[0]) or is_solved():
                    break
        return self.best

    @property
    def runners_up(self) -> list[int]:
        return [code for code in self.ranking if code not in self.best]

    def gamble(self, is_stuck: Callable[[], bool]) -> bool:
        """For a reward that pays only for several codes at once: random mixes run until one wins."""
        with suppress(OutOfBudget), track("Trying random mixes of codes"):
            while is_stuck() and self._gambles < _MOST_GAMBLES:
                self._gambles += 1
                wild = (
                    self._generator.permutation(len(self._slots))[:_CODES_IN_A_WILD_MIX] for _ in range(_WILD_MIXES)
                )
                mixes = [self._joined(self.best, codes.tolist()) for codes in wild]
                if all((mix, row) in self._known for mix in mixes for row in range(self._rows)):
                    break
                if self._round(dict.fromkeys(mixes), 1):
                    return True
        return False

    def _round(self, entrants: dict[Mix, int | None], first_rows: int) -> bool:
        order = self._generator.permutation(self._rows).tolist()
        first, second, last = (order[:count] for count in (first_rows, *_ROWS[1:]))
        ranked = self._ranked(entrants, first)
        self.ranking = list(
            dict.fromkeys([*(code for mix in ranked if (code := entrants[mix]) is not None), *self.ranking])
        )
        survivors = self._ranked([*ranked[: _SURVIVORS[0]], *self._best_by_part(ranked, first), self.best], second)
        winners = survivors[: survivors.index(self.best)]
        if not winners:
            return False
        by_part = self._best_by_part(winners, second)
        crosses = [self._crossed(pair) for pair in (*combinations(winners[: _SURVIVORS[1]], 2), winners[:3], by_part)]
        finalists = self._ranked([*winners, *crosses], second)[: _SURVIVORS[2]]
        before = self.best
        self.best = self._ranked([self.best, *finalists], [*last, *self._last_rows])[0]
        return self.best != before

    def _ranked(self, mixes: Iterable[Mix], rows: Sequence[int]) -> list[Mix]:
        mixes = list(dict.fromkeys(mixes))
        wanted = defaultdict(list)
        for mix in mixes:
            wanted[tuple(row for row in rows if (mix, row) not in self._known)].append(mix)
        for missing, some in wanted.items():
            if missing:
                losses = self._judge(some, missing)
                self._known |= {(mix, row): losses[k, n] for k, mix in enumerate(some) for n, row in enumerate(missing)}
        return sorted(mixes, key=lambda mix: self._losses(mix, rows).mean() + sum(self._costs[code] for code in mix))

    def _losses(self, mix: Mix, rows: Sequence[int]) -> np.ndarray:
        return np.mean([self._known[mix, row] for row in rows], 0)

    def _best_by_part(self, mixes: Sequence[Mix], rows: Sequence[int]) -> list[Mix]:
        """With several rewards, the winner on each."""
        return [mixes[number] for number in np.array([self._losses(mix, rows) for mix in mixes]).argmin(0)]

    def _crossed(self, mixes: Sequence[Mix]) -> Mix:
        """Where they want the same slot, the first has it."""
        kept = self.best.intersection(*mixes)
        return self._joined(kept, [code for mix in reversed(mixes) for code in sorted(mix - self.best)])

    def _joined(self, mix: Mix, codes: Iterable[int]) -> Mix:
        return joined(mix, codes, self._slots)

    def _toggled(self, mix: Mix, code: int) -> Mix:
        return mix - {code} if code in mix else self._joined(mix, [code])
