"""Runs a stock model's layers one at a time, with the arguments that the model itself would give them.

A stand-in for the model, which shares all of its weights, has stubs in place of layers. They note what they are
called with: masks, rotary angles and whatever else the architecture has.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from bbt_ipt.core.errors import BbtIptError


def find_stack(half: nn.Module) -> tuple[nn.Module, str]:
    """The module that holds the layers, and their name in it."""
    lists = [
        (owner, name)
        for owner in half.modules()
        for name, child in owner.named_children()
        if isinstance(child, nn.ModuleList)
    ]
    if not lists:
        raise BbtIptError(f"{type(half).__name__} has no stack of layers for an adapter. Use --tune prompt.")
    return max(lists, key=lambda found: sum(weight.numel() for weight in getattr(*found).parameters()))


def answering_half(model: Any) -> nn.Module:
    """The part that forms the answer: neither an encoder of text, nor one of images."""
    has_other_parts = model.config.is_encoder_decoder or hasattr(model.config, "vision_config")
    return model.get_decoder() if has_other_parts else model


def shallow_copy(module: nn.Module) -> Any:
    """Its children can be replaced without changing the original's."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    twin.training = False
    vars(twin).pop("forward", None)  # accelerate binds one to the original
    return twin


class _Stub(nn.Module):
    def __init__(self, layer: nn.Module, answer: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(layer=layer, answer=answer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["layer"], name)

    def forward(self, *given: Any, **named: Any) -> Any:
        return vars(self)["answer"](*given, **named)


class LayerCall(NamedTuple):
    """All of a layer's arguments but the first, which is the residual stream."""

    given: tuple[Any, ...]
    named: dict[str, Any]


class Stack:
    def __init__(self, owner: nn.Module, name: str) -> None:
        self._owner = owner
        self._name = name
        self.layers: nn.ModuleList = getattr(owner, name)
        self._returns_more: bool | None = None

    def enter(self, **inputs: Any) -> tuple[Tensor, list[LayerCall]]:
        """The first layer's input, and each layer's other arguments. `inputs` are the stock model's."""
        calls: list[LayerCall] = []
        first: list[Any] = []

        def note(x: Tensor, *given: Any, **named: Any) -> Any:
            calls.append(LayerCall(given, named))
            if not first:
                first.extend([x, self._first_output(x, calls[0])])
            return first[1]

        self._with_stubs(note)(**inputs, use_cache=False)
        return first[0], calls

    def run(self, number: int, x: Tensor, call: LayerCall, **more: Any) -> Tensor:
        output = self.layers[number](x, *call.given, **call.named, **more)
        return output if isinstance(output, Tensor) else output[0]

    def leave(self, x: Tensor, **inputs: Any) -> Tensor:
        """What the head reads, if the last layer gives `x`."""

        def give(entering: Tensor, *given: Any, **named: Any) -> Any:
            return (x, None, None) if self._returns_more else x

        return self._with_stubs(give)(**inputs, use_cache=False)[0]

    def _first_output(self, x: Tensor, call: LayerCall) -> Any:
        """Some stacks hand more of it on than the residual stream, such as T5's position bias. It must then be real."""
        if self._returns_more is False:
            return x
        output = self.layers[0](x, *call.given, **call.named)
        self._returns_more = not isinstance(output, Tensor)
        return output

    def _with_stubs(self, answer: Callable[..., Any]) -> nn.Module:
        twin = shallow_copy(self._owner)
        twin._modules[self._name] = nn.ModuleList(_Stub(layer, answer) for layer in self.layers)
        return twin
