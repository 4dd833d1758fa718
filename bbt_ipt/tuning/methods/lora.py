"""LoRA (Hu et al., 2021), by PEFT: low-rank updates by backprop.

They act on every attention's queries and values, or for generation on every linear layer.
"""

import copy
from typing import Any

import torch

from bbt_ipt.core.adaptation import Factors
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.run_settings import WeightSettings
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.tuning.gradient import Schedule
from bbt_ipt.tuning.methods.base import FROZEN_STEP_PASSES, RowTotals, descent_passes
from bbt_ipt.tuning.methods.own_weights import OwnWeights
from bbt_ipt.tuning.trial import GradientTrial

RANK = 8
ALPHA = 16
RATES = (1e-3,)
_DOWN = ".lora_A.default.weight"
_UP = ".lora_B.default.weight"


class Lora(OwnWeights):
    description = "Tuning a LoRA"

    def private_copy(self, model: FrozenModel, seed: int, everywhere: bool = False) -> FrozenModel:
        import peft

        twin = sharing_weights(model.model)
        is_known = twin.config.model_type in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        config = peft.LoraConfig(
            r=RANK, lora_alpha=ALPHA, target_modules=None if is_known and not everywhere else "all-linear"
        )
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


def factors_of(weights: Arrays) -> Factors:
    """Of a run's own weights. Empty if they are no LoRA's."""
    names = [name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)]
    return {
        name: (torch.tensor(weights[name + _DOWN]), ALPHA / RANK * torch.tensor(weights[name + _UP])) for name in names
    }


def sharing_weights(model: Any) -> Any:
    """A copy whose layers can be changed, at no cost in memory."""
    # An 8-bit layer keeps its weights a second time, in a state of its own.
    states = {id(layer.state): layer.state for layer in model.modules() if hasattr(layer, "state")}
    return copy.deepcopy(model, states | {id(weight): _shared(weight) for weight in model.parameters()})


def _shared(weight: torch.nn.Parameter) -> torch.nn.Parameter:
    """PEFT freezes what it finds, and a user's own model may be in training."""
    return torch.nn.Parameter(weight.detach(), requires_grad=False) if weight.requires_grad else weight
