"""Prompt tuning: every number of one task's soft prompt, by backprop."""

from pathlib import Path

import numpy as np
import torch

from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.settings import RunSettings
from bbt_ipt.measures.selection import DevCheck
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.gradient import Descent, Schedule, backpropagate
from bbt_ipt.tuning.methods.base import FROZEN_STEP_PASSES, Method, RowTotals, descent_passes
from bbt_ipt.tuning.trial import Fit, GradientTrial, chosen_solutions

RATES = (0.03, 0.1, 0.3)
"""In units of the model's embedding scale, so that one grid suits every model."""


class PromptTuning(Method[GradientTrial]):
    def fit(self, trial: GradientTrial) -> Fit:
        first = (
            trial.init.solution.adaptation
            if trial.init
            else initial_prompt(trial.model, trial.prompt_length, trial.settings.seed)
        )
        schedule = Schedule.of(trial.settings, RATES)
        tuned, history = tune_prompt(trial.model, trial.evaluator, first, schedule, checkpoint=trial.checkpoint)
        start, result = chosen_solutions(history, first, tuned)
        return Fit(history=history, start=start, result=result)

    def passes(self, settings: RunSettings, rows: RowTotals) -> float:
        return descent_passes(settings, rows, rates=len(RATES), step_passes=FROZEN_STEP_PASSES)


def initial_prompt(model: FrozenModel, length: int, seed: int) -> Prompts:
    """Gaussian, at the embeddings' scale. Real tokens would be copied into generated text."""
    drawn = np.random.default_rng(seed).standard_normal((1, length, model.info.hidden_size), dtype=np.float32)
    return Prompts(torch.from_numpy(drawn * model.info.embedding_scale).to(model.device))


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
    scale, origin = model.info.embedding_scale, start.values.to(model.device)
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
