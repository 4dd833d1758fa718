"""MSF's second stage: trains the auto-encoder through the frozen model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.evaluation import Evaluator, Meter
from bbt_ipt.gradient import Descent, backpropagate, batch_rows
from bbt_ipt.losses import cross_entropy
from bbt_ipt.models.prompted import PromptedModel
from bbt_ipt.msf.autoencoder import AutoEncoder
from bbt_ipt.msf.stage_one import SeenTask
from bbt_ipt.selection import Check
from bbt_ipt.settings import RECIPES, MsfSettings
from bbt_ipt.tasks.task import Part

_RATE = 0.05
_TASKS_PER_STEP = 2
_CHECKS = 3


def vary_answers(batch: Part, generator: np.random.Generator) -> Part:
    """The same rows with their candidates listed in another order."""
    framing = batch.framing
    if framing.kind == "choice":
        rows = (row._replace(options=tuple(map(str, generator.permutation(row.options)))) for row in batch.rows)
        return Part(framing, tuple(rows))
    order = generator.permutation(len(framing.labels))
    labels, words = (tuple(names[n] for n in order) for names in (framing.labels, framing.words))
    return Part(replace(framing, labels=labels, words=words), batch.rows)


class Training:
    def __init__(
        self, model: PromptedModel, tasks: Sequence[SeenTask], coder: AutoEncoder, settings: MsfSettings
    ) -> None:
        self._model, self._tasks, self._coder, self._settings = model, tasks, coder, settings
        self._recipe = RECIPES[settings.recipe]
        self.meter = Meter()

    def run(self, checkpoint: Path) -> list[Check]:
        # The untrained auto-encoder copies prompts that these very dev rows chose, so it would win unfairly.
        return Descent(
            "Learning the subspace", self._coder.weights, self._backward, self._check,
            self._settings.steps or 1, [_RATE], _CHECKS, self.meter, checkpoint, self._coder.rate_factors,
            start_competes=False,
        ).run()  # fmt: skip

    def _backward(self, step: int) -> float:
        """Each step takes the next tasks of a shuffled round through all of them."""
        losses = []
        for turn in range(step * _TASKS_PER_STEP, (step + 1) * _TASKS_PER_STEP):
            (number,) = batch_rows(len(self._tasks), 1, turn, self._settings.seed)
            losses.append(self._backward_task(int(number), visit=turn // len(self._tasks)))
        return fmean(losses)

    def _backward_task(self, number: int, visit: int) -> float:
        coder, recipe, seed = self._coder, self._recipe, self._settings.seed
        train = self._tasks[number].train
        batch = train.take(batch_rows(len(train), self._settings.batch_size, visit, seed, number))
        generator = np.random.default_rng([seed, number, visit, 1])
        if recipe.varies_order:
            batch = vary_answers(batch, generator)
        error = (coder.decode(coder.codes()[[number]]) - coder.prompts[number]).square().mean()
        (self._settings.alpha * error).backward()
        z = coder.codes()[[number]]
        if generator.random() < recipe.centre_share:
            z = z * generator.random()
        z = z + recipe.noise * torch.as_tensor(generator.standard_normal(z.shape)).to(z)
        prompt = coder.decode(z)[0] * self._model.info.embedding_scale
        loss = backpropagate(self._model, prompt, batch, cross_entropy, self.meter)
        return loss + self._settings.alpha * error.item()

    @torch.no_grad()
    def check_each(self) -> list[Check]:
        """Every task on its dev rows, under its reconstructed prompt."""
        prompts = self._coder.decode(self._coder.codes()) * self._model.info.embedding_scale
        backend = LocalBackend(self._model)
        return [
            Evaluator(backend, task.train, task.dev, task.metric, meter=self.meter).check(prompt)
            for task, prompt in zip(self._tasks, prompts, strict=True)
        ]

    def _check(self) -> Check:
        checks = self.check_each()
        loss, score = fmean(c.dev_loss for c in checks), fmean(c.dev_score for c in checks)
        return Check(loss, score, spent=self.meter.spent())
