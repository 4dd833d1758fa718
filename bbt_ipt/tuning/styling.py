"""How a search for generated text begins: it measures directions, and races the learned codes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce

import numpy as np

from bbt_ipt.core.errors import UnusableTask
from bbt_ipt.core.progress import track
from bbt_ipt.subspaces.lora import LoraSubspace
from bbt_ipt.tuning.imitating import Imitator
from bbt_ipt.tuning.measuring import Measurer
from bbt_ipt.tuning.racing import Mix, Race
from bbt_ipt.tuning.search import Search
from bbt_ipt.tuning.trial import ForwardTrial

RANDOM_DIM = 51
"""As many as the shipped styles, so that a random subspace is their control."""
_LATER_ENTRANTS, _RUNNERS_UP = 16, 3
_SHARE_FOR_THE_OPTIMIZER = {False: 0.4, True: 0.1}
"""By whether the objective is a reward."""
_PATIENCE = 250
"""In answers. After a race, an optimizer that has found nothing by then seldom does."""
_WISHING_ROWS, _BUDGET_PER_WISHING_ROW = 32, 8


def base_subspace(trial: ForwardTrial) -> LoraSubspace | None:
    """The learned one. A random one stands in if that was asked for, or if no answers can be measured."""
    if isinstance(trial.learned, LoraSubspace):
        return trial.learned
    if trial.measuring and trial.settings.subspace is None and trial.settings.dim is None:
        return None
    measurer = Measurer(trial.evaluator.backend, trial.meter, trial.settings.seed)
    return measurer.random(trial.train, trial.settings.dim or RANDOM_DIM)


def begin_in_styles(trial: ForwardTrial, exact: bool) -> Search:
    settings, evaluator, rows = trial.settings, trial.evaluator, trial.measuring
    measurer, base = Measurer(evaluator.backend, trial.meter, settings.seed), base_subspace(trial)
    wishing = min(_WISHING_ROWS, len(trial.train), settings.budget // _BUDGET_PER_WISHING_ROW) * bool(settings.wish)
    context = None
    with suppress(UnusableTask):  # a chat template that knows no earlier turns
        context = measurer.demonstrations(rows) if rows else None
    context = measurer.wish(trial.train.take(range(wishing)), settings.wish) if wishing else context
    errors = measurer.errors(rows, context.decode(np.ones((1, context.dim))) if context else None) if rows else None
    subspace = reduce(LoraSubspace.joined, filter(None, (base, context, errors)))
    search = Search(subspace.to(evaluator.backend.device), evaluator, settings, callback=trial.callback)
    search.rough &= not exact
    search.left -= wishing
    learned = base.dim if base else 0
    start = np.pad(np.zeros(learned), (0, subspace.dim - learned), constant_values=float(bool(rows)))
    if trial.init:  # its measured directions were of other rows
        start[:learned] = trial.init.record.z[:learned]
    search.begin(start)
    if settings.start != "codes" or search.is_solved:
        return search
    in_play = np.zeros(0)
    if base:
        racer = _Racer(trial, search, base, context.dim if context else 0)
        winner, in_play = racer.winner(), racer.runners_up()
        if rows and winner[:learned].any():  # what the codes leave undone
            search.widen(remaining := measurer.errors(rows, search.subspace.decode(winner[None])))
            winner = np.pad(winner, (0, remaining.dim), constant_values=1.0)
        search.consider(winner)
        in_play += np.abs(winner[: len(in_play)])
        if evaluator.objective.counts_answers:
            _go_on_for_a_reward(trial, search, racer, measurer)
    is_in_play = np.pad(in_play, (0, search.subspace.dim - len(in_play))) + np.abs(search.best)
    search.free = np.flatnonzero((is_in_play > 0) | (np.arange(search.subspace.dim) >= learned))
    return search


def _go_on_for_a_reward(trial: ForwardTrial, search: Search, racer: "_Racer", measurer: Measurer) -> None:
    if trial.settings.measure:
        Imitator(trial, search, measurer).run()
    while racer.gambles(lambda: any(value <= 0 for value in trial.evaluator.objective.unmoved().values())):
        search.consider(racer.winner())
    search.patience = _PATIENCE


class _Racer:
    """Runs a race in a search's subspace. The context's directions run as one more code."""

    def __init__(self, trial: ForwardTrial, search: Search, base: LoraSubspace, context_dim: int) -> None:
        self._search, self._budget, dim = search, trial.settings.budget, search.subspace.dim
        self._codes = np.pad(base.codes if base.tasks else np.eye(base.dim), ((0, 0), (0, dim - base.dim)))
        slots = [task.category if task.example else "task" for task in base.tasks] or list(map(str, range(base.dim)))
        if context_dim:
            self._codes = np.vstack([self._codes, np.eye(dim)[base.dim : base.dim + context_dim].sum(0)])
            slots.append("context")
        self._has_reward = trial.evaluator.objective.counts_answers
        self._race = Race(slots, len(trial.evaluator.train), self._judge, trial.settings.seed)

    def winner(self) -> np.ndarray:
        # A likelihood shows at once which codes are of no use. A reward may show it only in company.
        later = None if self._has_reward else _LATER_ENTRANTS
        with track("Racing the learned codes"):
            return self._point(self._race.run(later, lambda: self._search.is_solved))

    def gambles(self, is_stuck: Callable[[], bool]) -> bool:
        with track("Trying random mixes of codes"):
            return self._race.gamble(is_stuck)

    def runners_up(self) -> np.ndarray:
        """Where the next best codes lie."""
        codes = [code for code in self._race.ranking if code not in self._race.best][:_RUNNERS_UP]
        return np.abs(self._codes[codes]).sum(0)

    def _point(self, mix: Mix) -> np.ndarray:
        return np.pad(self._codes[sorted(mix)].sum(0), (0, self._search.subspace.dim - self._codes.shape[1]))

    def _judge(self, mixes: Sequence[Mix], rows: Sequence[int]) -> np.ndarray:
        reserve = round(_SHARE_FOR_THE_OPTIMIZER[self._has_reward] * self._budget)
        return self._search.losses_by_row(np.array(list(map(self._point, mixes))), rows, reserve)
