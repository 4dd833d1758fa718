"""Intrinsic subspace tuning by forward passes alone, with any ask/tell optimizer."""

import math

import numpy as np

from bbt_ipt.core.run_settings import SubspaceSettings
from bbt_ipt.core.settings import ADAPTER_DIM, RANDOM_DIM
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.subspaces.adapter import SURVEYED_ROWS, AdapterSubspace
from bbt_ipt.subspaces.prompt import PromptSubspace
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tuning.methods.base import TYPICAL_DEV_CHECKS, Method, RowTotals
from bbt_ipt.tuning.search import ROTATING_ROWS, Search
from bbt_ipt.tuning.styling import base_subspace, begin_in_styles
from bbt_ipt.tuning.trial import Fit, ForwardTrial, chosen_solutions


def subspace_of(trial: ForwardTrial) -> Subspace:
    """The learned one, or else a random one."""
    settings = trial.settings
    if trial.learned:
        return trial.learned
    if trial.kind == "lora" and (base := base_subspace(trial)):
        return base
    if trial.kind == "adapter":
        survey = trial.evaluator.backend.survey(trial.train.chunks(SURVEYED_ROWS)[0].inputs, settings.layers)
        return AdapterSubspace.random(trial.info, survey, dim=settings.dim or ADAPTER_DIM, seed=settings.seed)
    dim = settings.dim or RANDOM_DIM
    return PromptSubspace.random(trial.info, dim=dim, prompt_length=trial.prompt_length, seed=settings.seed)


def begin_search(trial: ForwardTrial, exact: bool = False) -> Search:
    if trial.kind == "lora" and trial.train.framing.kind == "generation":
        return begin_in_styles(trial, exact)
    search = Search(
        subspace_of(trial).to(trial.evaluator.backend.device), trial.evaluator, trial.settings, callback=trial.callback
    )
    search.rough &= not exact
    search.begin(np.array(trial.init.record.z) if trial.init else None)
    return search


def fit_of(search: Search, history: list[DevCheck], curve: list[tuple[int, float]] | None = None) -> Fit:
    points = (search.subspace.decode(np.array([history[number].z])) for number in (0, chosen(history)))
    start, result = chosen_solutions(history, *points)
    return Fit(
        history=history,
        start=start,
        result=result,
        subspace=search.subspace,
        lowest_loss=math.inf if search.approximates else search.lowest_loss,
        loss_curve=curve,
        rough=search.rough and not search.approximates,
        was_futile=search.was_futile,
    )


class BlackBoxSearch(Method[ForwardTrial]):
    def fit(self, trial: ForwardTrial) -> Fit:
        search = begin_search(trial)
        search.run(trial.make_optimizer, trial.is_futile)
        return fit_of(search, search.history, search.curve)

    def passes(self, settings: SubspaceSettings, rows: RowTotals) -> float:
        each = min(rows.train, settings.batch_rows or (ROTATING_ROWS if rows.rotate else math.inf))
        return (settings.budget or 1) * each + TYPICAL_DEV_CHECKS * (rows.dev + rows.train * (each < rows.train))
