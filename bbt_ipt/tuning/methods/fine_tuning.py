"""Fine-tuning: every weight of a copy of the model, by backprop."""

import copy
from dataclasses import replace

import torch

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.settings import RunSettings
from bbt_ipt.measures.selection import chosen
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.store.runs import Solution
from bbt_ipt.tuning.gradient import Descent, Schedule, loss_gradients
from bbt_ipt.tuning.methods.base import Method, RowTotals, descent_passes
from bbt_ipt.tuning.predictors import ModelPredictor, Predictor
from bbt_ipt.tuning.trial import Fit, GradientTrial

RATES = (2e-5, 1e-4, 5e-4)
_STEP_PASSES = 4.5


class FineTuning(Method[GradientTrial]):
    def fit(self, trial: GradientTrial) -> Fit:
        model, no_prompt = _private_copy(trial.model), Prompts.none(trial.info.hidden_size)
        evaluator, schedule = replace(trial.evaluator, backend=LocalBackend(model)), Schedule.of(trial.settings, RATES)
        parameters = dict(model.model.requires_grad_().named_parameters())
        leaves = list(parameters.values())

        def backward(step: int) -> float:
            batch = schedule.batch(evaluator.all_train, step)
            loss, gradients = loss_gradients(
                model, no_prompt, batch, loss=evaluator.smooth_loss, meter=trial.meter, leaves=leaves
            )
            for leaf, gradient in zip(leaves, gradients, strict=True):
                leaf.grad = gradient
            return loss

        history = Descent(
            description="Fine-tuning",
            parameters=parameters,
            backward=backward,
            check=lambda: evaluator.evaluate_and_check(no_prompt),
            schedule=schedule,
            meter=trial.meter,
            checkpoint=trial.checkpoint,
        ).run()
        weights = {name: parameter.detach().cpu().numpy() for name, parameter in parameters.items()}
        result = Solution(no_prompt, history[chosen(history)].calibration, weights)
        return Fit(history=history, start=Solution(no_prompt, history[0].calibration), result=result)

    def load(self, solution: Solution, source: ModelSource) -> Predictor:
        if not solution.weights:
            return super().load(solution, source)
        model = _private_copy(source.model)
        model.model.load_state_dict({k: torch.from_numpy(v) for k, v in solution.weights.items()}, strict=False)
        return ModelPredictor(LocalBackend(model), solution.adaptation, solution.calibration)

    def passes(self, settings: RunSettings, rows: RowTotals) -> float:
        return descent_passes(settings, rows, rates=len(RATES), step_passes=_STEP_PASSES)


def _private_copy(model: FrozenModel) -> FrozenModel:
    """A float32 copy whose weights may change; the shared model's never do."""
    twin = copy.deepcopy(model.model).float().eval()
    return FrozenModel(twin, model.encoder.tokenizer, model.info.family, model.info.name)
