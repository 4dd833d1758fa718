"""Intrinsic subspace tuning by forward passes alone, with any ask/tell optimizer."""

import math
from dataclasses import replace

import numpy as np

from bbt_ipt.core.adaptation import Adaptation, Loras
from bbt_ipt.core.run_settings import SubspaceSettings
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tuning.jobs import baking, examples, labels, reward
from bbt_ipt.tuning.jobs.labels import ROTATING_ROWS
from bbt_ipt.tuning.jobs.opening import Opening
from bbt_ipt.tuning.methods.base import TYPICAL_DEV_CHECKS, Method, RowTotals
from bbt_ipt.tuning.objectives.divergence import Divergence
from bbt_ipt.tuning.search.loop import Ending, Loop
from bbt_ipt.tuning.trial import Fit, ForwardTrial, chosen_solutions


def begin_job(trial: ForwardTrial, approximate: bool) -> Opening:
    if trial.kind != "lora" or trial.train.framing.kind != "generation":
        return labels.begin(trial, approximate)
    if isinstance(trial.evaluator.objective, Divergence):
        return baking.begin(trial, approximate)
    if trial.evaluator.objective.counts_answers:
        return reward.begin(trial, approximate)
    return examples.begin(trial, approximate)


def fit_of(opening: Opening, history: list[DevCheck]) -> Fit:
    search = opening.search
    first, best = (np.array([history[number].z]) for number in (opening.start_check, chosen(history)))
    refitted = opening.refit(best[0]) if opening.refit else None
    subspace = refitted or search.subspace
    start, result = chosen_solutions(history, _compact(subspace, first), _compact(subspace, best), opening.start_check)
    return Fit(
        history=history,
        start=start,
        start_check=opening.start_check,
        result=result,
        subspace=subspace,
        was_refitted=refitted is not None,
        was_cut_short=search.budget.was_cut_short,
        lowest_loss=search.lowest_loss if search.losses_are_exact else math.inf,
        low_precision=search.approximate and search.losses_are_exact,
    )


def _compact(subspace: Subspace, point: np.ndarray) -> Adaptation:
    """A point of a learned subspace keeps its whole basis, by which a server knows it."""
    decoded = subspace.decode(point)
    return decoded.pruned() if isinstance(decoded, Loras) and subspace.measured_dim else decoded


class BlackBoxSearch(Method[ForwardTrial]):
    def fit(self, trial: ForwardTrial) -> Fit:
        opening = begin_job(trial, approximate=True)
        search = opening.search
        ending = Loop(search, opening.course, trial.settings, trial.make_optimizer).run()
        return replace(fit_of(opening, search.history), loss_curve=search.curve, was_futile=ending is Ending.FUTILE)

    def passes(self, settings: SubspaceSettings, rows: RowTotals) -> float:
        each = min(rows.train, settings.batch_rows or (ROTATING_ROWS if rows.rotate else math.inf))
        checked = rows.dev + rows.train if each < rows.train else rows.dev
        return (settings.budget or 1) * each + TYPICAL_DEV_CHECKS * checked
