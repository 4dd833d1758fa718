"""Intrinsic subspace tuning by forward passes alone, with any ask/tell optimizer."""

import math

import numpy as np

from bbt_ipt.core.settings import RANDOM_DIM, RunSettings
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.subspaces.prompt import PromptSubspace
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tuning.methods.base import TYPICAL_DEV_CHECKS, Method, RowTotals
from bbt_ipt.tuning.search import Search
from bbt_ipt.tuning.trial import Fit, ForwardTrial, chosen_solutions


def begin_search(trial: ForwardTrial) -> Search:
    settings = trial.settings
    subspace: Subspace = trial.learned or PromptSubspace.random(
        trial.info, dim=settings.dim or RANDOM_DIM, prompt_length=trial.prompt_length, seed=settings.seed
    )
    search = Search(subspace.to(trial.evaluator.backend.device), trial.evaluator, settings)
    search.begin()
    return search


def fit_of(search: Search, history: list[DevCheck], curve: list[tuple[int, float]] | None = None) -> Fit:
    points = (search.subspace.decode(np.array([history[number].z])) for number in (0, chosen(history)))
    start, result = chosen_solutions(history, *points)
    return Fit(
        history=history,
        start=start,
        result=result,
        subspace=search.subspace,
        lowest_loss=search.lowest_loss,
        loss_curve=curve,
    )


class BlackBoxSearch(Method[ForwardTrial]):
    def fit(self, trial: ForwardTrial) -> Fit:
        search = begin_search(trial)
        search.run(trial.make_optimizer)
        return fit_of(search, search.history, search.curve)

    def passes(self, settings: RunSettings, rows: RowTotals) -> float:
        searching = settings.budget * min(rows.train, settings.batch_rows or math.inf)
        return searching + TYPICAL_DEV_CHECKS * (rows.dev or rows.train)
