"""What every way of scoring has in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.models.encoding import Encoded, Ids
from bbt_ipt.models.paths.packing import prefixes

_IN_PLACE = {"GELUActivation": torch.ops.aten.gelu_, "SiLUActivation": torch.ops.aten.silu_}


class ScoringPath:
    """Scores batches of rows under batches of prompts. Differentiable, and it owns no weights."""

    equal_lengths_only = False

    def __init__(self, model: Any, decoder_lead: Ids) -> None:
        self.model = model
        self.decoder_lead = decoder_lead
        self.device: torch.device = model.device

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

    def score(self, begun: Any, batch: Any) -> Tensor:
        raise NotImplementedError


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
