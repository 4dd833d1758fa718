"""MSF's second stage: trains the auto-encoder through the frozen model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.measures.losses import centred, cross_entropy
from bbt_ipt.measures.selection import DevCheck
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.msf.autoencoder import AutoEncoder
from bbt_ipt.msf.batches import varied_batch
from bbt_ipt.msf.seen import SeenTask
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.gradient import Descent, Schedule, batch_rows, loss_gradients

_TASKS_PER_STEP = 2
_LEAST_ROWS = 4  # to take a label's mean over
_MOST_CHECKS = 3
_TRAINED_ROWS_PER_CHECKED_ROW = 8
_WRITING_WEIGHTS = ("output_weight", "origin")
_RATE = 0.05
_SETTLING_RATE = 0.025
_SETTLING_SHARE = 0.7


class Training:
    def __init__(
        self,
        model: FrozenModel,
        tasks: Sequence[SeenTask],
        coder: AutoEncoder,
        settings: MsfSettings,
    ) -> None:
        self._model = model
        self._tasks = tasks
        self._coder = coder
        self._settings = settings
        self._recipe = settings.recipe_parts
        self._steps = settings.steps or 1
        self._steps_done = 0
        self._judged: tuple[Tensor, list[DevCheck]] | None = None
        self.meter = Meter()

    def run(self, work: Path) -> list[DevCheck]:
        history = self._learn_all(work / "autoencoder.safetensors")
        return history + (self._settle_centre(work / "centre.safetensors") if self._settings.centre_steps else [])

    def _learn_all(self, checkpoint: Path) -> list[DevCheck]:
        trained = self._steps * _TASKS_PER_STEP * self._settings.batch_size
        checked = sum(len(task.dev) for task in self._tasks)
        checks = min(_MOST_CHECKS, max(1, trained // (_TRAINED_ROWS_PER_CHECKED_ROW * checked)))
        return self._descend("Learning the subspace", self._coder.weights, self._steps, checks, checkpoint)

    def _settle_centre(self, checkpoint: Path) -> list[DevCheck]:
        """Every search starts at the centre, where no task's code lies. So the last steps train mostly there."""
        self._steps_done = self._steps
        weights = {name: self._coder.weights[name] for name in _WRITING_WEIGHTS}
        history = self._descend("Settling the centre", weights, self._settings.centre_steps or 1, 1, checkpoint)
        return [replace(check, step=self._steps + (check.step or 0)) for check in history]

    def _descend(
        self, description: str, weights: dict[str, Tensor], steps: int, checks: int, checkpoint: Path
    ) -> list[DevCheck]:
        # The untrained auto-encoder copies prompts that these very dev rows chose, so it would win unfairly.
        schedule = Schedule(
            steps=steps,
            rates=[_SETTLING_RATE if self._steps_done else _RATE],
            batch_size=self._settings.batch_size,
            checks=checks,
            seed=self._settings.seed,
            start_competes=False,
        )
        return Descent(
            description=description,
            parameters=weights,
            backward=self._backward,
            check=self._check,
            schedule=schedule,
            meter=self.meter,
            checkpoint=checkpoint,
            rate_factors=self._coder.rate_factors,
        ).run()

    def _backward(self, step: int) -> float:
        """Each step takes the next tasks of a shuffled round through all of them."""
        losses = []
        first = (self._steps_done + step) * _TASKS_PER_STEP
        for turn in range(first, first + _TASKS_PER_STEP):
            (number,) = batch_rows(len(self._tasks), 1, turn, self._settings.seed)
            losses.append(self._backward_task(int(number), visit=turn // len(self._tasks)))
        return fmean(losses)

    def _backward_task(self, number: int, visit: int) -> float:
        coder = self._coder
        recipe = self._recipe
        settings = self._settings
        train = self._tasks[number].train
        generator = np.random.default_rng([settings.seed, number, visit, 1])
        if recipe.varies_labels:
            batch = varied_batch(train, settings.batch_size, generator)
        else:
            batch = train.take(batch_rows(len(train), settings.batch_size, visit, settings.seed, number))
        if recipe.tokens_per_row:
            batch = self._within(batch, recipe.tokens_per_row * settings.batch_size)
        error = (coder.decode(coder.codes()[[number]]) - coder.prompts[number]).square().mean()
        (settings.alpha * error).backward()
        z = coder.codes()[number]
        if generator.random() < recipe.centre_share:
            z = z * generator.random()
        if self._steps_done and generator.random() < _SETTLING_SHARE:
            z = z * 0
        z = z + recipe.noise * torch.as_tensor(generator.standard_normal(z.shape)).to(z)
        centring = recipe.centring if batch.framing.kind == "classification" else 0
        return self._backward_batch(z, batch, centring) + settings.alpha * error.item()

    def _within(self, batch: FramedRows, tokens: int) -> FramedRows:
        """The first rows, so that tasks with long rows don't take most of the time."""
        rows = self._model.encoder.encode(batch.inputs, self._settings.prompt_length)
        costs = np.cumsum([len(row.context) + sum(map(len, row.answers)) for row in rows])
        least = min(len(batch), _LEAST_ROWS if batch.framing.kind == "classification" else 2)
        return batch.take(range(max(least, int((costs <= tokens).sum()))))

    def _backward_batch(self, z: Tensor, batch: FramedRows, centring: float) -> float:
        scale = self._model.info.embedding_scale
        prompt = self._coder.decode(z[None])[0] * scale
        leaf = prompt.detach().requires_grad_()
        objective = centred(cross_entropy, centring)
        loss, (gradient,) = loss_gradients(
            self._model, Prompts(leaf[None]), batch, loss=objective, meter=self.meter, leaves=[leaf]
        )
        prompt.backward(gradient)
        return loss

    @torch.no_grad()
    def check_each(self) -> list[DevCheck]:
        """Every task on its dev rows, under its reconstructed prompt."""
        prompts = self._coder.decode(self._coder.codes()) * self._model.info.embedding_scale
        if self._judged is None or not torch.equal(self._judged[0], prompts):
            checks = [
                task.evaluator(self._model, self._recipe, self.meter).check(Prompts(prompt[None]))
                for task, prompt in zip(self._tasks, prompts, strict=True)
            ]
            self._judged = prompts, checks
        return self._judged[1]

    def _check(self) -> DevCheck:
        checks = self.check_each()
        loss = fmean(c.dev_loss for c in checks)
        score = fmean(c.dev_score for c in checks)
        return DevCheck(loss, score, spent=self.meter.spent())
