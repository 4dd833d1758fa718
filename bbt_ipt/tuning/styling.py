"""How a search for generated text begins: it measures directions, and races the learned codes."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

import numpy as np

from bbt_ipt.core.errors import UnusableTask
from bbt_ipt.core.progress import track
from bbt_ipt.subspaces.lora import LoraSubspace
from bbt_ipt.tuning.measuring import Measurer
from bbt_ipt.tuning.racing import Mix, Race
from bbt_ipt.tuning.search import Search
from bbt_ipt.tuning.trial import ForwardTrial

RANDOM_DIM = 51
"""As many as the shipped styles, so that a random subspace is their control."""
_LATER_ENTRANTS, _RUNNERS_UP = 16, 3
_SHARE_FOR_THE_OPTIMIZER = {False: 0.4, True: 0.1}
"""By whether the objective is a reward."""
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
    if settings.start != "codes" or not base or search.is_solved:
        return search
    winner, runners_up = _race(trial, search, base, context.dim if context else 0)
    if rows and winner[:learned].any():  # what the codes leave undone
        search.widen(remaining := measurer.errors(rows, search.subspace.decode(winner[None])))
        winner = np.pad(winner, (0, remaining.dim), constant_values=1.0)
    if search.can_judge:
        search.consider(winner)
    is_in_play = np.pad(runners_up, (0, search.subspace.dim - len(runners_up))) + np.abs(winner) + np.abs(search.best)
    search.free = np.flatnonzero((is_in_play > 0) | (np.arange(search.subspace.dim) >= learned))
    return search


def _race(trial: ForwardTrial, search: Search, base: LoraSubspace, context_dim: int) -> tuple[np.ndarray, np.ndarray]:
    """The winning point, and where the next best codes lie. The context's directions run as one more code."""
    dim, objective = search.subspace.dim, trial.evaluator.objective
    codes = np.pad(base.codes if base.tasks else np.eye(base.dim), ((0, 0), (0, dim - base.dim)))
    slots = [task.category if task.example else "task" for task in base.tasks] or list(map(str, range(base.dim)))
    if context_dim:
        codes, slots = np.vstack([codes, np.eye(dim)[base.dim : base.dim + context_dim].sum(0)]), [*slots, "context"]
    reserve = round(_SHARE_FOR_THE_OPTIMIZER[objective.counts_answers] * trial.settings.budget)

    def point(mix: Mix) -> np.ndarray:
        return codes[sorted(mix)].sum(0)

    with track("Racing the learned codes", trial.settings.budget) as update:

        def judge(mixes: Sequence[Mix], rows: Sequence[int]) -> np.ndarray | None:
            update(trial.settings.budget - search.left, "")
            return search.losses_by_row(np.array([point(mix) for mix in mixes]), rows, reserve)

        race = Race(slots, len(trial.evaluator.train), judge, trial.settings.seed)
        # A likelihood shows at once which codes are of no use. A reward may show it only in company.
        later = None if objective.counts_answers else _LATER_ENTRANTS
        best = race.run(
            later, lambda: any(value <= 0 for value in objective.unmoved().values()), lambda: search.is_solved
        )
    return point(best), np.abs(codes[[code for code in race.ranking if code not in best][:_RUNNERS_UP]]).sum(0)
