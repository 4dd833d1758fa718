"""Ways of training the decoder to compare with the shipped one."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.measures.losses import centred, cross_entropy
from bbt_ipt.msf.training import Training
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.gradient import loss_gradients

_ROUGHNESS_WEIGHT = 1.0
_ROUGHNESS_DISTANCE = 2.0
_SEARCH_STEP = 2.0
_RENAMED_SHARE = 0.3
_EMPTY_NAMES = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


class _Variant(Training):
    def _backward(self, step: int) -> float:
        self._generator = np.random.default_rng([self._settings.seed, step, 3])
        return super()._backward(step)

    def _prompts(self, z: Tensor) -> Tensor:
        return self._coder.decode(z) * self._model.info.embedding_scale


class Renamed(_Variant):
    """Some batches get letters for label names."""

    def _backward_batch(self, z: Tensor, batch: FramedRows, centring: float) -> float:
        framing = batch.framing
        if framing.labels and self._generator.random() < _RENAMED_SHARE:
            words = tuple(_EMPTY_NAMES[sorted(framing.labels).index(label)] for label in framing.labels)
            batch = FramedRows(replace(framing, words=words), batch.rows)
        return super()._backward_batch(z, batch, centring)


class Straightened(_Variant):
    """Penalizes the second difference of two rows' scores along a random direction."""

    def _backward_batch(self, z: Tensor, batch: FramedRows, centring: float) -> float:
        move = torch.as_tensor(self._generator.standard_normal(len(z))).to(z)
        line = z.detach() + torch.tensor([[-1.0], [0], [1]]).to(z) * _ROUGHNESS_DISTANCE * move / move.norm()
        scores = self._model.log_probs(Prompts(self._prompts(line)), batch.take(range(min(2, len(batch)))).inputs)
        bend = (scores[0] - 2 * scores[1] + scores[2])[scores[1].isfinite()]
        (_ROUGHNESS_WEIGHT * torch.nn.functional.huber_loss(bend, torch.zeros_like(bend))).backward()
        return super()._backward_batch(z, batch, centring)


class AfterSearch(_Variant):
    """The loss on half of a batch, after a step from the centre down the gradient of the other half."""

    def _backward_batch(self, z: Tensor, batch: FramedRows, centring: float) -> float:
        if len(batch) < 4 or self._generator.random() < 0.5:
            return super()._backward_batch(z, batch, centring)
        support, query = (batch.take(rows) for rows in np.array_split(np.arange(len(batch)), 2))
        centre = torch.zeros_like(z, requires_grad=True)
        prompt = self._prompts(centre[None])[0]
        leaf = prompt.detach().requires_grad_()
        _, (pull,) = loss_gradients(
            self._model,
            Prompts(leaf[None]),
            support,
            loss=centred(cross_entropy, centring),
            meter=self.meter,
            leaves=[leaf],
        )
        # Differentiable in the decoder, which thereby learns to make the step a good one.
        (slope,) = torch.autograd.grad(prompt, centre, pull, create_graph=True)
        return super()._backward_batch(-_SEARCH_STEP * torch.nn.functional.normalize(slope, dim=0), query, centring)
