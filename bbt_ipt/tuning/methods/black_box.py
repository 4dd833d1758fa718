"""Intrinsic subspace tuning by forward passes alone, with any ask/tell optimizer."""

import math
from dataclasses import replace

import numpy as np

from bbt_ipt.core.run_settings import SubspaceSettings
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.tuning.jobs import examples, labels, reward
from bbt_ipt.tuning.jobs.labels import ROTATING_ROWS
from bbt_ipt.tuning.jobs.opening import Opening
from bbt_ipt.tuning.methods.base import TYPICAL_DEV_CHECKS, Method, RowTotals
from bbt_ipt.tuning.search.loop import Ending, Loop
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import Fit, ForwardTrial, chosen_solutions


def begin_job(trial: ForwardTrial, approximate: bool) -> Opening:
    if trial.kind != "lora" or trial.train.framing.kind != "generation":
        return labels.begin(trial, approximate)
    if trial.evaluator.objective.counts_answers:
        return reward.begin(trial, approximate)
    return examples.begin(trial, approximate)


def fit_of(search: Search, history: list[DevCheck]) -> Fit:
    points = (search.subspace.decode(np.array([history[number].z])) for number in (0, chosen(history)))
    start, result = chosen_solutions(history, *points)
    return Fit(
        history=history,
        start=start,
        result=result,
        subspace=search.subspace,
        lowest_loss=search.lowest_loss if search.losses_are_exact else math.inf,
        low_precision=search.approximate and search.losses_are_exact,
    )


class BlackBoxSearch(Method[ForwardTrial]):
    def fit(self, trial: ForwardTrial) -> Fit:
        search, course = begin_job(trial, approximate=True)
        ending = Loop(search, course, trial.settings, trial.make_optimizer).run()
        return replace(fit_of(search, search.history), loss_curve=search.curve, was_futile=ending is Ending.FUTILE)

    def passes(self, settings: SubspaceSettings, rows: RowTotals) -> float:
        each = min(rows.train, settings.batch_rows or (ROTATING_ROWS if rows.rotate else math.inf))
        return (settings.budget or 1) * each + TYPICAL_DEV_CHECKS * (rows.dev + rows.train * (each < rows.train))
