"""What every way of scoring has in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.paths.packing import prefixes
from bbt_ipt.models.tokenizing import Ids

_IN_PLACE = {"GELUActivation": torch.ops.aten.gelu_, "SiLUActivation": torch.ops.aten.silu_}


Kept = tuple[Tensor, ...]
"""What one row needs of the layers that an adapter leaves alone."""


class Scored(NamedTuple):
    scores: Tensor
    """[K, rows, C]"""
    states: Tensor
    """[K, rows, hidden]: the last hidden state, at the first token in which a row's answers differ."""

    @classmethod
    def join(cls, parts: Sequence["Scored"], dim: int) -> "Scored":
        return cls(*(torch.cat(field, dim) for field in zip(*parts, strict=True)))

    def in_order(self, rows: Tensor) -> "Scored":
        return Scored(*(field.index_select(1, rows) for field in self))


class ScoringPath:
    """Scores batches of rows under batches of prompts. Differentiable, and it owns no weights."""

    equal_lengths_only = False

    def __init__(self, model: Any, decoder_lead: Ids) -> None:
        self.model = model
        self.decoder_lead = decoder_lead
        self.device: torch.device = model.device

    @property
    def mixes_adapters(self) -> bool:
        """A population's adapters each act on their share of a batch. These models hold one with positions first."""
        return self.model.config.model_type not in ("xlnet", "fsmt")

    def shared_tokens(self, rows: Sequence[Encoded]) -> Ids:
        """The beginning of all contexts that `begin` handles once for each prompt."""
        return ()

    def size(self, row: Encoded, prompt_length: int, shared: int) -> int:
        """What a row takes from the token budget, for one prompt."""
        return prompt_length + len(row.context) + len(prefixes(row.answers))

    def prepare(self, rows: Sequence[Encoded], prompt_length: int, shared: int, width: int) -> Any:
        """All the work on a batch that does not depend on the prompts. The result is cached."""
        raise NotImplementedError

    def begin(self, prompts: Tensor, shared: Tensor) -> Any:
        """All the work on prompts that does not depend on the batch."""
        return prompts

    def score(self, begun: Any, batch: Any) -> Scored:
        raise NotImplementedError

    def group(self, rows: Sequence[Encoded], sizes: Sequence[int], budget: int, pads: bool = False) -> list[list[int]]:
        """Row numbers in batches of similar length, each within the budget or a single row."""
        groups: list[list[int]] = []
        used = 0
        for number in sorted(range(len(rows)), key=lambda number: len(rows[number].context)):
            fits = bool(groups) and used + sizes[number] <= budget
            if fits and self.equal_lengths_only and not pads:
                fits = len(rows[groups[-1][0]].context) == len(rows[number].context)
            if not fits:
                groups.append([])
                used = 0
            groups[-1].append(number)
            used += sizes[number]
        return groups

    def no_prompt(self) -> Tensor:
        table = self.model.get_input_embeddings().weight
        return torch.zeros(1, 0, table.shape[1], dtype=self.model.dtype, device=self.device)


class StagedPath(ScoringPath):
    """A path that can stop below the layer `first`, and later go on from there for a whole population."""

    keeps_trees = True
    """Whether the first of what is kept has a state for each beginning of the row's answers."""

    def below(self, rows: Sequence[Encoded], first: int) -> list[Kept]:
        raise NotImplementedError

    def size_above(self, row: Encoded) -> int:
        """What a row takes from the token budget, for one candidate."""
        return len(prefixes(row.answers))

    def prepare_above(self, rows: Sequence[Encoded], width: int) -> Any:
        return self.prepare(rows, 0, 0, width)

    def above(self, kept: Sequence[Kept], batch: Any, first: int, candidates: int) -> Scored:
        raise NotImplementedError


def plus(made: Tensor, x: Tensor) -> Tensor:
    """In place, unless backprop is to pass: a quantized layer's output can't be changed then."""
    return made + x if made.requires_grad else made.add_(x)


def rms_norm(x: Tensor, norm: Any) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


def activate(x: Tensor, activation: Any) -> Tensor:
    """`activation(x)`, in a quicker form where there is one. It may overwrite `x`."""
    name = type(activation).__name__
    if name in _IN_PLACE and not x.requires_grad:
        return _IN_PLACE[name](x)
    if name != "NewGELUActivation":
        return activation(x)
    if x.device.type != "cpu":
        return F.gelu(x, approximate="tanh")
    # (1 + tanh(u)) / 2 is sigmoid(2u), and on a CPU sigmoid is several times faster than tanh.
    twice_root = 1.5957691216057308
    return torch.addcmul(x.new_tensor(twice_root), x, x, value=0.044715 * twice_root).mul_(x).sigmoid_() * x
