"""The final norm and the output layer as a linear map, on the words that are in question."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.models.frozen import FrozenModel

_RIVALS, _MOST_WORDS = 4, 3000


class LinearHead:
    def __init__(self, model: FrozenModel, normed: Tensor, residual: Tensor, targets: Tensor) -> None:
        layer = model.model.get_output_embeddings()
        normed, residual, targets = (own.to(layer.weight.device) for own in (normed, residual, targets))
        rivals, totals = [], []
        for states in normed.split(256):
            logits = layer(states.to(model.model.dtype)).float().to(states.device)
            rivals.append(logits.topk(_RIVALS).indices.flatten())
            totals.append(logits.logsumexp(-1))
        counts = torch.bincount(torch.cat(rivals), minlength=len(layer.weight)).index_fill(0, targets, 2**30)
        words = counts.topk(min(int(counts.count_nonzero()), max(_MOST_WORDS, len(targets)))).indices.sort().values
        self._words = words
        self._targets, weight = torch.searchsorted(words, targets), layer.weight[words].float()
        self.logits = F.linear(normed, weight, None if layer.bias is None else layer.bias[words].float())
        # All other words stand together as one more, which no change moves.
        total = torch.cat(totals)
        self._rest = (total + (1 - (self.logits.logsumexp(-1) - total).exp()).clamp(min=1e-6).log())[:, None]
        self._scale = residual.square().mean(1, keepdim=True).rsqrt()
        unit = residual * self._scale
        gain = (normed * unit).sum(0) / unit.square().sum(0).clamp(min=1e-9)
        self._weight = (weight - layer.weight.mean(0, dtype=torch.float32)) * gain
        covariance = F.linear(self._weight.T.contiguous(), self._weight.T.contiguous()) / len(words)
        covariance.diagonal().add_(0.1 * covariance.diagonal().mean() + 1e-12)
        self._whitened = torch.linalg.solve(covariance, self._weight.T).contiguous()

    def effect(self, change: Tensor) -> Tensor:
        return F.linear(change.to(self._scale.device) * self._scale, self._weight)

    def losses(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(torch.cat([logits, self._rest], 1), self._targets, reduction="none")

    def remedy(self, logits: Tensor) -> Tensor:
        """For each token, a change of the residual stream that would about undo its loss."""
        errors = F.one_hot(self._targets, logits.shape[1]) - torch.cat([logits, self._rest], 1).softmax(-1)[:, :-1]
        direction = F.linear(errors, self._whitened)
        slope = (self.effect(direction) * errors).sum(1, keepdim=True)
        wrong = errors.clamp(min=0).sum(1, keepdim=True)
        return direction * self.losses(logits)[:, None] * wrong / (slope + 1e-3 * slope.mean() + 1e-12)

    def moving(self, nats: Mapping[int, float]) -> Tensor:
        """For each token, a change of the residual stream that moves these words' logits so far, and others little."""
        wanted = self._weight.new_tensor([nats.get(word, 0.0) for word in self._words.tolist()])
        whitened, weight = self._whitened.T[wanted != 0], self._weight[wanted != 0]
        overlap = weight @ whitened.T
        overlap.diagonal().mul_(1.01)
        return torch.linalg.solve(overlap, wanted[wanted != 0]) @ whitened / self._scale
