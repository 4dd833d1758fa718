"""Prompt tuning: every number of one task's soft prompt, by backprop."""

from pathlib import Path

import numpy as np
import torch

from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.run_settings import PromptTuningSettings
from bbt_ipt.measures.selection import DevCheck
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.gradient import Descent, Schedule, backpropagate
from bbt_ipt.tuning.methods.base import FROZEN_STEP_PASSES, Method, RowTotals, descent_passes
from bbt_ipt.tuning.trial import Fit, GradientTrial, chosen_solutions

RATES = (0.3,)
"""In units of the model's embedding scale, so that one rate suits every model."""
_COMMON_WORDS = " Which of these options best fits the following text? Read it and choose one answer."


class PromptTuning(Method[GradientTrial]):
    def fit(self, trial: GradientTrial) -> Fit:
        first: Adaptation = initial_prompt(trial.model, trial.prompt_length, trial.settings.seed)
        if trial.init:
            first = trial.init.solution.adaptation
        else:
            first = _with_label_words(first, trial.model, trial.train.framing.words)
        schedule = Schedule.of(trial.settings, RATES)
        tuned, history = tune_prompt(trial.model, trial.evaluator, first, schedule, checkpoint=trial.checkpoint)
        start, result = chosen_solutions(history, first, tuned)
        return Fit(history=history, start=start, result=result)

    def passes(self, settings: PromptTuningSettings, rows: RowTotals) -> float:
        return descent_passes(settings, rows, rates=len(RATES), step_passes=FROZEN_STEP_PASSES)


def initial_prompt(model: FrozenModel, length: int, seed: int) -> Prompts:
    """Gaussian, at the embeddings' scale. Real tokens would be copied into generated text."""
    drawn = np.random.default_rng(seed).standard_normal((1, length, model.info.hidden_size), dtype=np.float32)
    return Prompts(torch.from_numpy(drawn * model.info.embedding_scale).to(model.device))


def _with_label_words(prompt: Adaptation, model: FrozenModel, words: tuple[str, ...]) -> Adaptation:
    """As Lester et al. (2021) begin: a token for each label, the mean of its embeddings, and then common tokens."""
    if not words:
        return prompt
    labels = [model.embed(model.encoder.plain(f" {word}") or model.encoder.blank_answer).mean(0) for word in words]
    common = model.embed(model.encoder.plain(_COMMON_WORDS))
    tokens = torch.cat([torch.stack(labels), common, prompt.values[0]])
    return prompt.with_values(tokens[None, : prompt.prompt_length])


def tune_prompt(
    model: FrozenModel,
    evaluator: Evaluator,
    start: Adaptation,
    schedule: Schedule,
    *,
    checkpoint: Path | None,
    description: str = "Prompt tuning",
    on_train: bool = True,
) -> tuple[Adaptation, list[DevCheck]]:
    """`on_train` also scores each checked prompt on all the shots, for its loss and calibration."""
    scale = model.info.embedding_scale
    origin = start.values.to(model.device)
    change = origin.new_zeros(origin.shape[1:]).requires_grad_()

    def backward(step: int) -> float:
        return backpropagate(
            model, Prompts(origin + scale * change), schedule.batch(evaluator.all_train, step), evaluator
        )

    def current() -> Prompts:
        return Prompts(origin + scale * change.detach())

    history = Descent(
        description=description,
        parameters={"change": change},
        backward=backward,
        check=lambda: (evaluator.evaluate_and_check if on_train else evaluator.check)(current()),
        schedule=schedule,
        meter=evaluator.meter,
        checkpoint=checkpoint,
    ).run()
    return current(), history
