"""What the methods share that change weights in a private copy of the model."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.files import Arrays
from bbt_ipt.measures.selection import chosen
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.store.runs import Solution
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.gradient import Descent, Schedule, loss_gradients
from bbt_ipt.tuning.methods.base import Method
from bbt_ipt.tuning.predictors import ModelPredictor, Predictor
from bbt_ipt.tuning.trial import Fit, GradientTrial


class OwnWeights(Method[GradientTrial]):
    description: str

    def private_copy(self, model: FrozenModel, seed: int, everywhere: bool = False) -> FrozenModel:
        """Those of its weights that require a gradient are tuned. The shared model's never change.

        `everywhere` asks a method that changes only some layers to change all.
        """
        raise NotImplementedError

    def schedule(self, trial: GradientTrial) -> Schedule:
        raise NotImplementedError

    def gradients(
        self, model: FrozenModel, leaves: list[Tensor], batch: FramedRows, evaluator: Evaluator, seed: tuple[int, int]
    ) -> tuple[float, list[Tensor]]:
        no_prompt = Prompts.none(model.info.hidden_size)
        return loss_gradients(
            model, no_prompt, batch, loss=evaluator.objective.loss_of_detail, meter=evaluator.meter, leaves=leaves
        )

    def fit(self, trial: GradientTrial) -> Fit:
        generates = trial.train.framing.kind == "generation"
        no_prompt = Prompts.none(trial.info.hidden_size)
        model = self.private_copy(trial.model, trial.settings.seed, generates)
        model.original = trial.model
        evaluator = replace(trial.evaluator, backend=LocalBackend(model))
        schedule = self.schedule(trial)
        parameters = tuned_weights(model)
        leaves = list(parameters.values())

        def backward(step: int) -> float:
            batch = schedule.batch(evaluator.all_train, step)
            loss, gradients = self.gradients(model, leaves, batch, evaluator, (schedule.seed, step))
            for leaf, gradient in zip(leaves, gradients, strict=True):
                leaf.grad = gradient
            return loss

        history = Descent(
            description=self.description,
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
        model = self.restored(source.model, solution.weights)
        return ModelPredictor(LocalBackend(model), solution.adaptation, solution.calibration)

    def restored(self, shared: FrozenModel, weights: Arrays) -> FrozenModel:
        model = self.private_copy(shared, 0)
        if tuned_weights(model).keys() != weights.keys():
            model = self.private_copy(shared, 0, everywhere=True)
        model.original = shared
        with torch.no_grad():
            for name, weight in tuned_weights(model).items():
                weight.copy_(torch.from_numpy(weights[name]))
        return model


def tuned_weights(model: FrozenModel) -> Mapping[str, Tensor]:
    return {name: weight for name, weight in model.model.named_parameters() if weight.requires_grad}
