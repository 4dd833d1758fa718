"""The paper's intrinsic subspace tuning: Adam on z.

An evaluation is here one pass over the shots, and the whole grid of rates shares the budget.
"""

import math

import torch

from bbt_ipt.core.run_settings import AdamSettings
from bbt_ipt.core.settings import GRADIENT_BATCH_ROWS
from bbt_ipt.measures.selection import DevCheck
from bbt_ipt.tuning.gradient import Descent, Schedule, backpropagate
from bbt_ipt.tuning.methods.base import FROZEN_STEP_PASSES, TYPICAL_DEV_CHECKS, Method, RowTotals
from bbt_ipt.tuning.methods.black_box import begin_job, fit_of
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import Fit, GradientTrial

RATES = (0.1, 0.3, 0.03)
"""The likeliest first, because a small budget tries only some."""
_MOST_CHECKS = 3
_LEAST_EVALUATIONS_PER_RATE = 10


class AdamInSubspace(Method[GradientTrial]):
    def fit(self, trial: GradientTrial) -> Fit:
        opening = begin_job(trial, approximate=False)
        search = opening.search
        schedule = _schedule(trial.settings, len(trial.evaluator.train), search.budget.left)
        return fit_of(opening, _descend(trial, search, schedule) if schedule.steps >= 1 else search.history)

    def passes(self, settings: AdamSettings, rows: RowTotals) -> float:
        return (settings.budget or 1) * FROZEN_STEP_PASSES * rows.train + TYPICAL_DEV_CHECKS * (rows.dev or rows.train)


def _schedule(settings: AdamSettings, rows: int, budget: int) -> Schedule:
    rates: tuple[float, ...] = (settings.learning_rate,) if settings.learning_rate else RATES
    rates = rates[: max(1, budget // _LEAST_EVALUATIONS_PER_RATE)]
    share = budget // len(rates)
    checks = max(1, min(_MOST_CHECKS, share // 4))
    size = min(settings.batch_rows or GRADIENT_BATCH_ROWS, rows)
    steps = int(min((share - checks) * rows // size, settings.steps or math.inf))
    return Schedule(steps=steps, rates=rates, batch_size=size, checks=checks, seed=settings.seed)


def _descend(trial: GradientTrial, search: Search, schedule: Schedule) -> list[DevCheck]:
    evaluator = trial.evaluator
    meter = trial.meter
    subspace = search.subspace
    z = torch.tensor(search.best, dtype=torch.float32, device=trial.model.device, requires_grad=True)

    anchor = z.new_tensor(search.anchor)

    def whole_passes() -> int:
        return math.ceil(meter.cost.backward_examples / len(evaluator.train))

    def backward(step: int) -> float:
        before = whole_passes()
        (search.prior_weight * (z - anchor).square().sum() / 2).backward()
        loss = backpropagate(
            trial.model, subspace.decode(z[None]), schedule.batch(evaluator.all_train, step), evaluator
        )
        meter.charge(evaluations=whole_passes() - before)
        return loss

    def check() -> DevCheck:
        judged = evaluator.evaluate_and_check(subspace.decode(z.detach()[None]))
        judged.z = z.tolist()
        search.report(judged.train_loss)
        return judged

    return Descent(
        description="Descending with Adam",
        parameters={"z": z},
        backward=backward,
        check=check,
        schedule=schedule,
        meter=meter,
        checkpoint=trial.checkpoint,
        history=search.history,
        is_over=lambda: search.budget.is_cut_short,
    ).run()
