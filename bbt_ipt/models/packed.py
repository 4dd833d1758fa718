"""Linear layers whose weights lie in the order that oneDNN reads them, which it would otherwise make at each call."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bbt_ipt.models.products import onednn_linear

_USUAL_ROWS = 128


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().bfloat16().contiguous(), _USUAL_ROWS)


class PackedLinear(nn.Linear):
    """A frozen layer's stand-in, in bfloat16 on a CPU. `weight` is only there for those who read it."""

    def __init__(self, layer: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.weight = layer.in_features, layer.out_features, layer.weight
        self.bias = None if layer.bias is None else nn.Parameter(layer.bias.detach().bfloat16(), requires_grad=False)
        self.packed = _packed(layer.weight)

    @cached_property
    def packed_transpose(self) -> Tensor:
        return _packed(self.weight.T)

    def forward(self, input: Tensor) -> Tensor:
        x = input.bfloat16()
        if x.requires_grad and torch.is_grad_enabled():
            return _ThroughPacked.apply(x, self)
        return onednn_linear(x, self.packed, self.bias)


class _ThroughPacked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        context.layer = layer
        return onednn_linear(x, layer.packed, layer.bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return onednn_linear(gradient.contiguous(), context.layer.packed_transpose), None
