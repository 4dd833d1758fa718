"""Fine-tuning: every weight of a float32 copy of the model, by backprop."""

import copy

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.run_settings import WeightSettings
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.memory import needing_memory
from bbt_ipt.tuning.gradient import Schedule
from bbt_ipt.tuning.methods.base import RowTotals, descent_passes
from bbt_ipt.tuning.methods.own_weights import OwnWeights
from bbt_ipt.tuning.trial import GradientTrial

RATES = (2e-5, 1e-4, 5e-4)
_STEP_PASSES = 4.5


class FineTuning(OwnWeights):
    description = "Fine-tuning"

    def private_copy(self, model: FrozenModel, seed: int, everywhere: bool = False) -> FrozenModel:
        if model.info.quantized:
            raise BbtIptError("Quantized weights can't be fine-tuned. Use --method lora, or the full model.")
        with needing_memory("A float32 copy of the model", "Use --method lora, or a smaller model."):
            twin = copy.deepcopy(model.model).float().eval().requires_grad_()
        return FrozenModel(twin, model.encoder.tokenizer, model.info.family, model.info.name)

    def schedule(self, trial: GradientTrial) -> Schedule:
        return Schedule.of(trial.settings, RATES)

    def passes(self, settings: WeightSettings, rows: RowTotals) -> float:
        return descent_passes(settings, rows, rates=len(RATES), step_passes=_STEP_PASSES)
