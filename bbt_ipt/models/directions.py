"""Directions for a LoRA, measured from a task's own rows by forward passes.

Each is a low-rank ridge regression, from what a layer's last linear map reads to what the residual stream still lacks
after that layer. The pass goes on with the fit applied, so each layer mends what those below it left.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, Factors
from bbt_ipt.core.records import Example, Inputs
from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.forcing import Forced
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.paths.causal import CausalPath
from bbt_ipt.models.paths.packing import common_length, id_tensor
from bbt_ipt.models.places import Place, hooked, last_places

RANK = 16
RANDOM_RANK = 32
_MOST_TOKENS, _MOST_ANSWER_TOKENS = 4000, 192
_TEACHER_TOKENS = 4000
_CONTEXT_RIDGE, _ERROR_RIDGE = 1.0, 1.0
_TEXT_WEIGHT = 0.5
"""How much it counts that the text's own positions stay as they are."""
_ERROR_LAYERS = 10
_ERROR_STEP = 0.5
_STEPS = (0.25, 0.5, 1.0, 2.0, 4.0)
_RIVALS, _MOST_WORDS = 4, 3000
_RANDOM_SHARE = 0.1


@torch.inference_mode()
def measure(model: FrozenModel, candidate: Adaptation, inputs: Inputs, what: str, seed: int) -> files.Arrays:
    """ "down/NAME" and "up/NAME" in half precision, and "depth/NAME", on top of the candidate.

    "context" takes each row twice, the second half with more in front, and makes the model read the first as it does
    those. "errors" makes the rows' answers likelier. "random" takes only its scale from the rows.
    """
    model = model.rounded if candidate.rough and model.info.search_dtype else model
    places, rows = last_places(model.adapters.places), model.encoder.encode(inputs, 0)
    rows = [row._replace(answers=(row.answers[0][:_MOST_ANSWER_TOKENS],)) for row in rows]
    count = len(rows) // 2 if what == "context" else len(rows)
    sizes = accumulate(len(row.context) + len(row.answers[0]) for row in rows[:count])
    batch = Forced(model, rows[: (kept := max(1, sum(size <= _MOST_TOKENS for size in sizes)))])
    fitter = _Fitter(batch, common_length([row.context for row in rows[:kept]]) * (model.info.family == "causal"))
    if what == "context":
        wanted = _teachers_states(model, places, rows[count : count + kept], inputs.examples[count : count + kept])
    with model.acting(candidate.to(model.device, model.model.dtype)):
        if what == "context":
            factors = fitter.follow(places, lambda name, states, fit: fit(wanted[name] - states, _CONTEXT_RIDGE))
        elif what == "errors":
            factors = _from_errors(model, dict(list(places.items())[-_ERROR_LAYERS:]), batch, fitter)
        else:
            factors = _random(places, batch, seed)
    arrays: files.Arrays = {}
    for name, (down, up) in factors.items():
        balance = (up.norm(dim=0) / down.norm(dim=1)).sqrt().nan_to_num(1.0, 1.0).clamp(min=1e-12)
        sides = {"down/": down * balance[:, None], "up/": up / balance}
        arrays |= {
            side + name: x.nan_to_num(0.0, 0.0, 0.0).clamp(-6e4, 6e4).half().cpu().numpy() for side, x in sides.items()
        }
        arrays[f"depth/{name}"] = np.array([places[name].layer], np.float32)
    return arrays


class _Fitter:
    def __init__(self, batch: Forced, shared: int) -> None:
        """The first `shared` positions are the same in every row, and count once."""
        self._batch, self._reading = batch, batch.real & ~batch.answering
        self._reading[1:, :shared] = False

    def follow(self, places: Mapping[str, Place], choose: Callable[..., tuple[Tensor, ...]]) -> Factors:
        """`choose` takes a place's name, the states after its layer, and a function that fits a change of those."""
        read: dict[str, Tensor] = {}
        factors: Factors = {}

        def after_layer(name: str, _: Tensor, output: Tensor) -> Tensor:
            answering = self._batch.answering.to(output.device)
            x = read.pop(name).float().view(*answering.shape, -1)  # some layers flatten their rows
            fit = partial(_ridge, x[answering], x[self._reading.to(output.device)])
            down, up, _ = choose(name, output[answering].float(), fit)
            factors[name] = down, up
            return output + F.linear(F.linear(x, down), up).to(output.dtype)

        with hooked(places, lambda name, x, _: read.__setitem__(name, x)), hooked(places, after_layer, blocks=True):
            self._batch.logits(most=1)
        return factors


def _ridge(x: Tensor, still: Tensor, change: Tensor, strength: float) -> tuple[Tensor, Tensor, Tensor]:
    """down, up, and the change that they make of `x`. They leave `still` nearly alone."""
    size = x.square().sum(1).mean()
    # The first token's activations can be a thousand times the others'.
    still = _TEXT_WEIGHT * still * (10 * size.sqrt() / still.norm(dim=1, keepdim=True)).clamp(max=1)
    both = torch.cat([x, still])
    is_dual = len(both) < both.shape[1]
    gram = F.linear(both, both) if is_dual else F.linear(both.T.contiguous(), both.T.contiguous())
    gram.diagonal().add_(strength * size + 1e-9)
    right = F.pad(change, (0, 0, 0, len(still))) if is_dual else x.T @ change
    solved = torch.cholesky_solve(right, torch.linalg.cholesky_ex(gram).L)
    weights = both.T @ solved if is_dual else solved
    fitted = x @ weights
    up = torch.linalg.eigh((fitted.T @ fitted).nan_to_num()).eigenvectors[:, -RANK:]
    return (weights @ up).T, up, fitted @ up @ up.T


def _teachers_states(
    model: FrozenModel, places: Mapping[str, Place], rows: Sequence[Encoded], examples: Sequence[Example]
) -> dict[str, Tensor]:
    """The residual stream after each layer, at the answers. A context that rows share is read once for them."""
    states = defaultdict(list)
    for _, pairs in groupby(zip(rows, examples, strict=True), key=lambda pair: pair[1].earlier):
        group, cache = [row for row, _ in pairs], None
        if isinstance(model.path, CausalPath) and (shared := model.path.shared_tokens(group)):
            with model.evaluating():
                cache = DynamicCache()
                model.model(id_tensor([shared], model.device), cache=cache, use_cache=True, logits_to_keep=1)
        at_once = max(1, _TEACHER_TOKENS // max(len(row.context) + len(row.answers[0]) for row in group))
        for first in range(0, len(group), at_once):
            some, more = group[first : first + at_once], {}
            if cache:
                some, more = (
                    [row._replace(context=row.context[len(shared) :]) for row in some],
                    {"cache": copy.deepcopy(cache), "use_cache": True},
                )
                more["cache"].batch_repeat_interleave(len(some))
            for name, seen in _states_after(places, Forced(model, some), **more).items():
                states[name].append(seen)
    return {name: torch.cat(parts) for name, parts in states.items()}


def _states_after(places: Mapping[str, Place], batch: Forced, **more: Any) -> dict[str, Tensor]:
    seen: dict[str, Tensor] = {}

    def watch(name: str, _: Tensor, output: Tensor) -> None:
        seen[name] = output[batch.answering.to(output.device)].float()

    with hooked(places, watch, blocks=True):
        batch.logits(most=1, **more)
    return seen


def _from_errors(model: FrozenModel, places: Mapping[str, Place], batch: Forced, fitter: _Fitter) -> Factors:
    """Boosting, with a layer for each round. A change of the residual stream is taken to reach the head as it is."""
    before = _states_after(places, batch)
    head = _Head(model, batch.states.float(), before[list(places)[-1]], batch.targets)

    def choose(name: str, states: Tensor, fit: Callable[..., tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, ...]:
        logits = head.logits + head.effect(states - before[name])
        down, up, change = fit(head.remedy(logits).to(states.device), _ERROR_RIDGE)
        effect = head.effect(change)
        step = min(_STEPS, key=lambda step: float(head.losses(logits + step * effect).sum()))
        return down, up * step * _ERROR_STEP, change

    return fitter.follow(places, choose)


class _Head:
    """The final norm and the output layer as a linear map, on the words that are in question."""

    def __init__(self, model: FrozenModel, normed: Tensor, residual: Tensor, targets: Tensor) -> None:
        layer = model.model.get_output_embeddings()
        targets, residual, rivals, totals = targets.to(normed.device), residual.to(normed.device), [], []
        for states in normed.split(256):
            logits = layer(states.to(layer.weight.dtype)).float()
            rivals.append(logits.topk(_RIVALS).indices.flatten())
            totals.append(logits.logsumexp(-1))
        counts = torch.bincount(torch.cat(rivals), minlength=len(layer.weight)).index_fill(0, targets, 2**30)
        words = counts.topk(min(int(counts.count_nonzero()), max(_MOST_WORDS, len(targets)))).indices.sort().values
        self._targets, weight = torch.searchsorted(words, targets), layer.weight[words].float()
        self.logits = F.linear(normed, weight, None if layer.bias is None else layer.bias[words].float())
        # All other words stand together as one more, which no change moves.
        total = torch.cat(totals)
        self._rest = (total + (1 - (self.logits.logsumexp(-1) - total).exp()).clamp(min=1e-6).log())[:, None]
        self._scale = residual.square().mean(1, keepdim=True).rsqrt()
        unit = residual * self._scale
        gain = (normed * unit).sum(0) / unit.square().sum(0).clamp(min=1e-9)
        self._weight = (weight - layer.weight.mean(0, dtype=torch.float32)) * gain
        covariance = self._weight.T @ self._weight / len(words)
        covariance.diagonal().add_(0.1 * covariance.diagonal().mean() + 1e-12)
        self._whitened = torch.linalg.solve(covariance, self._weight.T).T

    def effect(self, change: Tensor) -> Tensor:
        return F.linear(change.to(self._scale.device) * self._scale, self._weight)

    def losses(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(torch.cat([logits, self._rest], 1), self._targets, reduction="none")

    def remedy(self, logits: Tensor) -> Tensor:
        """For each token, a change of the residual stream that would about undo its loss."""
        errors = F.one_hot(self._targets, logits.shape[1]) - torch.cat([logits, self._rest], 1).softmax(-1)[:, :-1]
        direction = errors @ self._whitened
        slope = (self.effect(direction) * errors).sum(1, keepdim=True)
        wrong = errors.clamp(min=0).sum(1, keepdim=True)
        return direction * self.losses(logits)[:, None] * wrong / (slope + 1e-3 * slope.mean() + 1e-12)


def _random(places: Mapping[str, Place], batch: Forced, seed: int) -> Factors:
    factors: Factors = {}
    generator = torch.Generator().manual_seed(seed)

    def draw(name: str, x: Tensor, output: Tensor) -> None:
        read, written = (side.flatten(0, -2)[batch.answering.flatten().to(x.device)].float() for side in (x, output))
        down = torch.randn(RANDOM_RANK, read.shape[1], generator=generator).to(read.device)
        up = torch.randn(written.shape[1], RANDOM_RANK, generator=generator).to(read.device)
        factors[name] = down, up * _RANDOM_SHARE * written.norm() / (read @ down.T @ up.T).norm()

    with hooked(places, draw):
        batch.logits(most=1)
    return factors
