"""Weights that stay in the checkpoint's file and in its precision, and are widened as they are used.

To the model they are float32 tensors. So its results are float32's, on any processor, and no weight exists twice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from bbt_ipt.models.products import prefers_onednn, product

HALVES = (torch.bfloat16, torch.float16)
_WIDENED_AT_ONCE = 2**20
"""Numbers. As float32 they stay in the processor's cache."""
_FEW_ROWS = 128
_VIEWS = {
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.squeeze, Tensor.unsqueeze, Tensor.expand),
    *(Tensor.t, Tensor.transpose, Tensor.permute, Tensor.split, Tensor.chunk, Tensor.T.__get__),  # type: ignore[attr-defined]
}
_in_low_precision: ContextVar[bool] = ContextVar("in_low_precision", default=False)


@contextmanager
def low_precision(wanted: bool = True) -> Iterator[None]:
    """In this block and thread, products with mapped weights are done in the precision that those are stored in."""
    token = _in_low_precision.set(wanted)
    try:
        yield
    finally:
        _in_low_precision.reset(token)


class MappedWeight(Tensor):
    """Products and look-ups widen only what they need. Any other operation gets a widened copy for its duration."""

    stored: Tensor

    @staticmethod
    def __new__(cls: Any, stored: Tensor) -> "MappedWeight":
        weight = Tensor._make_wrapper_subclass(cls, stored.shape, dtype=torch.float32, device=stored.device)
        weight.stored = stored
        return weight

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, given: Any = (), named: Any = None) -> Any:
        named = named or {}
        if function is F.linear and len(given) > 1 and isinstance(given[1], cls):
            return _linear(*given, **named)
        if function is F.embedding and isinstance(given[1], cls):
            return F.embedding(given[0], given[1].stored).float()
        if function is Tensor.__getitem__ and isinstance(given[0], cls):
            part = given[0].stored[given[1]]
            is_in_the_file = part.untyped_storage().data_ptr() == given[0].stored.untyped_storage().data_ptr()
            return cls(part) if is_in_the_file and part.ndim > 1 else part.float()
        if function in _VIEWS:  # a view must share its tensor's memory, and a widened copy does not
            return function(given[0].stored.float(), *given[1:], **named)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*given, **named)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, given: Any = (), named: Any = None) -> Any:  # type: ignore[override]
        if operator is torch.ops.aten.detach.default:
            return cls(given[0].stored)
        if operator._schema.is_mutable and isinstance(given[0], cls):
            raise RuntimeError("A mapped weight can't be changed. Copy the model first.")
        given, named = tree_map(lambda value: value.stored.float() if isinstance(value, cls) else value, (given, named))
        return operator(*given, **named or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        """A copy is there to be changed, so it is an ordinary weight."""
        return nn.Parameter(self.stored.float(), requires_grad=False)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MappedWeight({self.stored!r})"


def as_stored(weight: Tensor) -> Tensor:
    return weight.stored if isinstance(weight, MappedWeight) else weight


def _is_large(weight: Tensor) -> bool:
    """A matrix or a stack of them, and not a vector or the kernels of a convolution by channel."""
    return weight.ndim > 1 and 1 not in weight.shape


def map_weights(model: nn.Module) -> None:
    """Makes a float32 model of one that was loaded in half precision. Only its small weights are copied."""
    mapped: dict[Tensor, nn.Parameter] = {}  # tied weights stay tied
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dtype in HALVES:
                wide = MappedWeight(weight.data) if _is_large(weight) else weight.data.float()
                setattr(module, name, mapped.setdefault(weight, nn.Parameter(wide, requires_grad=False)))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.dtype in HALVES:
                setattr(module, name, buffer.float())


def _linear(x: Tensor, weight: MappedWeight, bias: Tensor | None = None) -> Tensor:
    is_narrow = _in_low_precision.get()
    if x.requires_grad and torch.is_grad_enabled():
        output = _Product.apply(x, weight.stored, is_narrow)
    else:
        output = _product(x, weight.stored, is_narrow)
    return output if bias is None else output + bias


def _blocks(stored: Tensor) -> tuple[Tensor, ...]:
    return stored.split(max(64, _WIDENED_AT_ONCE // stored.shape[1]))


def _product(x: Tensor, stored: Tensor, is_narrow: bool) -> Tensor:
    if is_narrow:
        return product(x.to(stored.dtype), stored).float()
    blocks = _blocks(stored)
    scratch = x.new_empty(blocks[0].shape)
    widened = (scratch[: len(block)].copy_(block) for block in blocks)
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) <= _FEW_ROWS and not prefers_onednn():  # torch's own routine is a third quicker this way round
        return torch.cat([F.linear(block, rows) for block in widened]).T.contiguous().view(*x.shape[:-1], len(stored))
    parts = [product(x, block) for block in widened]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class _Product(torch.autograd.Function):
    """Autograd would keep every widened block for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, stored: Tensor, is_narrow: bool) -> Tensor:
        context.stored = stored
        context.is_narrow = is_narrow
        return _product(x, stored, is_narrow).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        stored = context.stored
        if context.is_narrow:
            return (gradient.to(stored.dtype) @ stored).float(), None, None
        blocks = _blocks(stored)
        shares = gradient.split([len(block) for block in blocks], -1)
        total = gradient.new_zeros(*gradient.shape[:-1], stored.shape[1])
        for share, block in zip(shares, blocks, strict=True):
            total += product(share.contiguous(), block.float().T)
        return total, None, None
