"""LoRA (Hu et al., 2021), by PEFT: low-rank updates of every attention's queries and values, by backprop."""

import copy

import torch

from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.run_settings import WeightSettings
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.tuning.gradient import Schedule
from bbt_ipt.tuning.methods.base import FROZEN_STEP_PASSES, RowTotals, descent_passes
from bbt_ipt.tuning.methods.own_weights import OwnWeights
from bbt_ipt.tuning.trial import GradientTrial

RANK, ALPHA = 8, 16
RATES = (1e-3,)


class Lora(OwnWeights):
    description = "Tuning a LoRA"

    def private_copy(self, model: FrozenModel, seed: int) -> FrozenModel:
        """It shares the frozen weights' memory."""
        import peft

        weights = model.model.parameters()
        twin = copy.deepcopy(model.model, {id(own): _shared(own) for own in weights})
        is_known = twin.config.model_type in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=None if is_known else "all-linear")
        with quietly(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            peft.inject_adapter_in_model(config, twin)
        for weight in twin.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()
        return FrozenModel(twin.eval(), model.encoder.tokenizer, model.info.family, model.info.name, type(model.path))

    def schedule(self, trial: GradientTrial) -> Schedule:
        return Schedule.of(trial.settings, RATES)

    def passes(self, settings: WeightSettings, rows: RowTotals) -> float:
        return descent_passes(settings, rows, rates=len(RATES), step_passes=FROZEN_STEP_PASSES)


def _shared(weight: torch.nn.Parameter) -> torch.nn.Parameter:
    """PEFT freezes what it finds, and a user's own model may be in training."""
    return torch.nn.Parameter(weight.detach(), requires_grad=False) if weight.requires_grad else weight
