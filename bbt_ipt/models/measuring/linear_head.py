"""The final norm and the output layer as a linear map, on the words that are in question."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.models.layers.head import OutputHead
from bbt_ipt.models.measuring.fitting import Targets, at
from bbt_ipt.models.measuring.ridge import solvable
from bbt_ipt.models.measuring.walk import Walk

_RIVALS = 4
_USUAL_WORDS = 3000
_MOST_WORDS = 6000
_TOKENS_AT_ONCE = 256


class _Answers(NamedTuple):
    """One batch's aimed tokens."""

    scale: Tensor
    """What the final norm multiplies each one's state by."""
    words: Tensor
    """The right ones, as columns. One that is too rare to be among the head's has the last, with all the rest."""


class LinearHead:
    """It is made from a walk that has passed the last layer. `right` has each batch's right words."""

    def __init__(self, walk: Walk, targets: Sequence[Targets], right: Mapping[int, Tensor]) -> None:
        self._walk = walk
        self._head = OutputHead(walk.model.model)
        layer = self._head.layer
        device = layer.weight.device
        right = {number: words.to(device) for number, words in right.items()}
        counts = torch.zeros(len(layer.weight), device=device)
        products = squares = torch.zeros(1, device=device)
        scales = {}
        totals = {}
        for number, words in right.items():
            places = targets[number].aimed_places
            residual = at(walk.states(number), places).to(device)
            normed = self._head.scaled(at(walk.final_states(number), places)).to(device)
            walk.shelf["normed", number] = normed
            scales[number] = residual.square().mean(1, keepdim=True).rsqrt()
            products = products + (normed * residual * scales[number]).sum(0)
            squares = squares + (residual * scales[number]).square().sum(0)
            rivals, totals[number] = self._rivals_and_totals(normed)
            counts.index_add_(0, rivals, torch.ones(len(rivals), device=device))
            counts.index_add_(0, words, torch.full((len(words),), 1e4, device=device))
        most = min(_MOST_WORDS, max(_USUAL_WORDS, int((counts >= 1e4).sum())), int(counts.count_nonzero()))
        self._words = counts.topk(most).indices.sort().values
        self._keep_logits(totals)
        column = torch.full((len(counts),), most, device=device)
        column[self._words] = torch.arange(most, device=device)
        self._answers = {number: _Answers(scales[number], column[words]) for number, words in right.items()}
        self._is_held: dict[int, Tensor] = {}
        self._linearize(products / squares.clamp(min=1e-9))

    def _rivals_and_totals(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        rivals = []
        totals = []
        for states in normed.split(_TOKENS_AT_ONCE):
            logits = self._head.layer(states.to(self._walk.model.model.dtype)).float()
            rivals.append(logits.topk(_RIVALS).indices.flatten())
            totals.append(logits.logsumexp(-1))
        return torch.cat(rivals), torch.cat(totals)

    def _keep_logits(self, totals: Mapping[int, Tensor]) -> None:
        """All other words stand together as one more, which no change moves."""
        layer = self._head.layer
        shelf = self._walk.shelf
        weight = layer.weight[self._words].float()
        bias = None if layer.bias is None else layer.bias[self._words].float()
        for number, total in totals.items():
            logits = F.linear(shelf["normed", number], weight, bias)
            rest = total + (1 - (logits.logsumexp(-1) - total).exp()).clamp(min=1e-6).log()
            shelf["logits", number] = torch.cat([logits, rest[:, None]], 1)
            shelf.discard(("normed", number))

    def _linearize(self, gain: Tensor) -> None:
        table = self._head.layer.weight
        blocks = (table[first : first + _MOST_WORDS].float().sum(0) for first in range(0, len(table), _MOST_WORDS))
        self._weight = (table[self._words].float() - sum(blocks) / len(table)) * gain
        covariance = self._weight.T @ self._weight / len(self._words)
        covariance.diagonal().add_(0.1 * covariance.diagonal().mean() + 1e-12)
        whitened = torch.linalg.solve(solvable(covariance), solvable(self._weight.T))
        self._whitened = whitened.to(gain.device).contiguous()

    def logits(self, number: int) -> Tensor:
        """As they were at the end of the walk."""
        return self._walk.shelf["logits", number]

    def effect(self, number: int, move: Tensor) -> Tensor:
        """On the logits, of this move of the residual stream."""
        scale = self._answers[number].scale
        return F.pad(F.linear(move.to(scale.device) * scale, self._weight), (0, 1))

    def hold(self, is_kept: Mapping[int, Tensor]) -> None:
        """Where these tokens are the likeliest already, the odds are to stay. To sharpen them would disturb facts."""
        for number, answers in self._answers.items():
            is_likeliest = self.logits(number)[:, :-1].argmax(1) == answers.words
            self._is_held[number] = is_likeliest & is_kept[number].to(is_likeliest)

    def _wanted_odds(self, number: int) -> Tensor:
        words = self._answers[number].words
        certain = F.one_hot(words, len(self._words) + 1).float()
        if number not in self._is_held:
            return certain
        return torch.where(self._is_held[number][:, None], self.logits(number).softmax(-1), certain)

    def losses(self, number: int, logits: Tensor) -> Tensor:
        if number not in self._is_held:
            return F.cross_entropy(logits, self._answers[number].words, reduction="none")
        return F.kl_div(logits.log_softmax(-1), self._wanted_odds(number), reduction="none").sum(1)

    def remedy(self, number: int, logits: Tensor) -> Tensor:
        """For each token, a move of the residual stream that would about undo its loss."""
        errors = (self._wanted_odds(number) - logits.softmax(-1))[:, :-1]
        direction = F.linear(errors, self._whitened)
        slope = (self.effect(number, direction)[:, :-1] * errors).sum(1, keepdim=True)
        wrong = errors.clamp(min=0).sum(1, keepdim=True)
        return direction * self.losses(number, logits)[:, None] * wrong / (slope + 1e-3 * slope.mean() + 1e-12)

    def moving(self, number: int, nats: Mapping[int, float]) -> Tensor:
        """For each token, a move of the residual stream that shifts these words' logits so far, and others little."""
        wanted = self._weight.new_tensor([nats.get(word, 0.0) for word in self._words.tolist()])
        whitened = self._whitened.T[wanted != 0]
        overlap = self._weight[wanted != 0] @ whitened.T
        overlap.diagonal().mul_(1.01)
        shares = torch.linalg.solve(solvable(overlap), solvable(wanted[wanted != 0])).to(wanted.device)
        return shares @ whitened / self._answers[number].scale
