"""Intrinsic subspace tuning: finds a task's z, by black-box search or by the paper's Adam."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from bbt_ipt.gradient import Descent, backpropagate, batch_rows
from bbt_ipt.optimizers import make_optimizer
from bbt_ipt.optimizers.custom import Custom
from bbt_ipt.outcome import Outcome, Setup
from bbt_ipt.search import Search
from bbt_ipt.selection import Check, chosen
from bbt_ipt.settings import GRADIENT_BATCH_ROWS
from bbt_ipt.subspace import Subspace

ADAM_RATES = (0.1, 0.3, 0.03)
"""The likeliest first, because a small budget tries only some."""
_ADAM_CHECKS = 3
_LEAST_EVALUATIONS_PER_RATE = 10


def tune_in_subspace(setup: Setup, subspace: Subspace, own_optimizer: Any = None) -> Outcome:
    search = Search(subspace, setup.evaluator, setup.settings)
    search.begin()
    if setup.settings.method == "adam":
        history = _descend(setup, subspace, search)
    else:
        named = partial(make_optimizer, setup.settings.method)
        search.run(named if own_optimizer is None else partial(Custom, own_optimizer))
        history = search.history
    start, prompt = (subspace.decode(np.array([history[n].z]))[0] for n in (0, chosen(history)))
    outcome = Outcome.of_prompts(setup, history, start, prompt)
    if setup.settings.method != "adam":
        outcome.extras["loss_curve"] = [[spent, round(loss, 5)] for spent, loss in search.curve]
    return outcome


def _descend(setup: Setup, subspace: Subspace, search: Search) -> list[Check]:
    """Here an evaluation is one pass over the shots, and the whole grid of rates shares the budget."""
    settings, evaluator, train = setup.settings, setup.evaluator, setup.evaluator.train
    rates = [settings.learning_rate] if settings.learning_rate else list(ADAM_RATES)
    rates = rates[: max(1, search.left // _LEAST_EVALUATIONS_PER_RATE)]
    share = search.left // len(rates)
    checks = max(1, min(_ADAM_CHECKS, share // 4))
    size = min(settings.batch_rows or GRADIENT_BATCH_ROWS, len(train))
    steps = min((share - checks) * len(train) // size, settings.steps or math.inf)
    if steps < 1:
        return search.history
    z = torch.tensor(search.best, dtype=torch.float32, device=setup.model.device, requires_grad=True)

    def backward(step: int) -> float:
        batch = train.take(batch_rows(len(train), size, step, settings.seed))
        cost = evaluator.meter.cost
        passes = math.ceil(cost.backward_examples / len(train))
        (search.prior_weight * z.square().sum() / 2).backward()
        loss = backpropagate(setup.model, subspace.decode(z[None])[0], batch, evaluator.smooth_loss, evaluator.meter)
        evaluator.meter.cost.evaluations += math.ceil(cost.backward_examples / len(train)) - passes
        return loss

    def check() -> Check:
        judged = evaluator.evaluate_and_check(subspace.decode(z.detach()[None])[0])
        judged.z = z.tolist()
        return judged

    return Descent(
        "Descending with Adam", {"z": z}, backward, check, int(steps), rates, checks,
        evaluator.meter, setup.checkpoint, history=search.history,
    ).run()  # fmt: skip
