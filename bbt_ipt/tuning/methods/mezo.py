"""MeZO (Malladi et al., 2023) in its LoRA form: plain descent along one random direction, from two forward passes."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.run_settings import WeightSettings
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.gradient import Schedule
from bbt_ipt.tuning.methods.base import RowTotals, descent_passes
from bbt_ipt.tuning.methods.lora import Lora
from bbt_ipt.tuning.trial import GradientTrial

RATES = (1e-2,)
STEPS = 1000
PERTURBATION = 1e-2


class Mezo(Lora):
    description = "Descending with MeZO"

    def schedule(self, trial: GradientTrial) -> Schedule:
        return replace(Schedule.of(trial.settings, RATES, STEPS), plain=True)

    @torch.no_grad()
    def gradients(
        self, model: FrozenModel, leaves: list[Tensor], batch: FramedRows, evaluator: Evaluator, seed: tuple[int, int]
    ) -> tuple[float, list[Tensor]]:
        generator = np.random.default_rng([*seed, 2])
        centre = [leaf.clone() for leaf in leaves]
        losses = []
        direction = [torch.from_numpy(generator.standard_normal(leaf.shape, np.float32)).to(leaf) for leaf in leaves]
        for sign in (1, -1, 0):
            for leaf, start, step in zip(leaves, centre, direction, strict=True):
                leaf.copy_(start + sign * PERTURBATION * step)
            if sign:
                losses.append(float(evaluator.evaluate(Prompts.none(model.info.hidden_size), batch)[0][0]))
        slope = (losses[0] - losses[1]) / (2 * PERTURBATION)
        return sum(losses) / 2, [slope * step for step in direction]

    def passes(self, settings: WeightSettings, rows: RowTotals) -> float:
        return descent_passes(settings, rows, rates=len(RATES), step_passes=2.2, steps=STEPS)
