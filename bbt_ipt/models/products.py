"""Matrix products on a CPU. Nothing here changes the model, or anything global."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_FEWEST_ROWS = 8


@cache
def _processor() -> dict[str, Any]:
    return dict(torch.cpu.get_capabilities()) if torch.backends.mkldnn.is_available() else {}


def has_bfloat16() -> bool:
    return any(_processor().get(name) for name in ("avx512_bf16", "amx_bf16"))


def prefers_onednn() -> bool:
    """torch's own routine can leave AVX-512 unused. Timing the two would make runs unrepeatable."""
    return bool(_processor().get("avx512_f"))


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The one private operator that we call. No public one reaches this routine, which can be twice as quick."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, by the quicker routine. No gradient passes."""
    if x.is_cpu and x.numel() and weight.numel() and prefers_onednn():
        return onednn_linear(x, weight)
    return F.linear(x, weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn_linear(x, weight, bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = context.saved_tensors, context.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            onednn_linear(gradient, weight.T) if wanted[0] else None,
            onednn_linear(rows.T, x.flatten(0, -2).T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


class _QuickProducts(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, given: Any = (), named: Any = None) -> Any:
        if function is F.linear and not named and _suits(*given[:2]):
            x, weight, *bias = given
            learns = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
            return (_Linear.apply if learns else onednn_linear)(x, weight, bias[0] if bias else None)
        return function(*given, **named or {})


def _suits(x: Tensor, weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.dtype == x.dtype == torch.float32
    return plain and x.numel() >= _FEWEST_ROWS * x.shape[-1]


def quick_products(device: torch.device, dtype: torch.dtype = torch.float32) -> AbstractContextManager[Any]:
    """It holds for the calling thread alone."""
    return _QuickProducts() if device.type == "cpu" and dtype == torch.float32 and prefers_onednn() else nullcontext()
