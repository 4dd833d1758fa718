"""What IST is measured against. Each baseline gets the same shots and the same selection rule."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bbt_ipt import metrics
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.evaluation import Meter
from bbt_ipt.gradient import Descent, batch_rows, loss_gradients
from bbt_ipt.losses import cross_entropy
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.outcome import Outcome, Setup
from bbt_ipt.predictors import ProbePredictor, PromptPredictor, private_copy
from bbt_ipt.prompts import Schedule, tune_prompt
from bbt_ipt.selection import Check, chosen
from bbt_ipt.settings import GRADIENT_BATCH_ROWS, GRADIENT_STEPS, RunSettings
from bbt_ipt.tasks.task import Part

PROMPT_RATES = (0.03, 0.1, 0.3)
WEIGHT_RATES = (2e-5, 1e-4, 5e-4)
PROBE_STRENGTHS = (1.0, 10.0, 100.0, 1000.0)
_CHECKS = 3


def _no_prompt(setup: Setup) -> Tensor:
    return torch.zeros(0, setup.evaluator.backend.info.hidden_size)


def _schedule(settings: RunSettings, grid: tuple[float, ...]) -> Schedule:
    rates = (settings.learning_rate,) if settings.learning_rate else grid
    size = settings.batch_rows or GRADIENT_BATCH_ROWS
    return Schedule(settings.steps or GRADIENT_STEPS, rates, size, _CHECKS, settings.seed)


def zero_shot(setup: Setup) -> Outcome:
    """With or without calibration. Scoring that only informs the report is not counted as cost."""
    evaluator, prompt = setup.evaluator, _no_prompt(setup)
    uncounted = replace(evaluator, meter=Meter())
    losses, scores = (evaluator if evaluator.calibrate else uncounted).evaluate(prompt[None])
    check = uncounted.check(prompt, (float(losses[0]), scores[0]))
    check.spent = evaluator.meter.spent()
    return Outcome.of_prompts(setup, [check], prompt, prompt)


def prompt_tuning(setup: Setup, start: Tensor) -> Outcome:
    schedule = _schedule(setup.settings, PROMPT_RATES)
    prompt, history = tune_prompt(setup.model, setup.evaluator, start, schedule, setup.checkpoint)
    return Outcome.of_prompts(setup, history, start, prompt)


def fine_tuning(setup: Setup) -> Outcome:
    model, prompt = private_copy(setup.model), _no_prompt(setup)
    evaluator, schedule = (
        replace(setup.evaluator, backend=LocalBackend(model)),
        _schedule(setup.settings, WEIGHT_RATES),
    )
    parameters = dict(model.model.requires_grad_().named_parameters())

    def backward(step: int) -> float:
        batch = evaluator.train.take(batch_rows(len(evaluator.train), schedule.batch_size, step, schedule.seed))
        leaves = list(parameters.values())
        loss, gradients = loss_gradients(model, prompt, batch, evaluator.smooth_loss, evaluator.meter, leaves)
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient
        return loss

    history = Descent(
        "Fine-tuning", parameters, backward, lambda: evaluator.evaluate_and_check(prompt),
        schedule.steps, schedule.rates, schedule.checks, evaluator.meter, setup.checkpoint,
    ).run()  # fmt: skip
    outcome = Outcome.of_prompts(setup, history, prompt, prompt)
    outcome.result = PromptPredictor(evaluator.backend, prompt, history[chosen(history)].calibration)
    outcome.weights = {name: parameter.detach().cpu().numpy() for name, parameter in parameters.items()}
    return outcome


def embedding_probe(encoder: SentenceEncoder, train: Part, dev: Part, metric: str, meter: Meter) -> Outcome:
    """Logistic regression on sentence embeddings, its regularization chosen on dev."""
    from sklearn.linear_model import LogisticRegression

    on_train, on_dev = (encoder.embed([row.text for row in part.rows]) for part in (train, dev))
    meter.cost.evaluations = meter.cost.dev_evaluations = 1
    meter.cost.forward_examples = len(train) + len(dev)
    labels = len(train.framing.labels)
    probes, history = [], []
    for strength in PROBE_STRENGTHS:
        fitted = LogisticRegression(C=strength, max_iter=2000).fit(on_train, train.targets)
        coefficients, intercepts = np.zeros((labels, on_train.shape[1])), np.full(labels, -1e9)
        intercepts[fitted.classes_] = 0
        rows = fitted.classes_[-len(fitted.coef_) :]  # of two classes, scikit-learn fits only the second
        coefficients[rows], intercepts[rows] = fitted.coef_, fitted.intercept_
        probe = ProbePredictor(encoder, {"coefficients": coefficients, "intercepts": intercepts})
        scores = probe.scores(on_dev)
        dev_score = metrics.measure(metric, dev.framing.choose(dev.rows, scores), dev.accepted)
        train_loss = float(cross_entropy(probe.scores(on_train), train.targets)[0])
        probes.append(probe)
        history.append(Check(float(cross_entropy(scores, dev.targets)[0]), dev_score, train_loss, spent=meter.spent()))
    best = probes[chosen(history)]
    return Outcome(history, probes[0], best, torch.zeros(0, on_train.shape[1]), best.weights)
