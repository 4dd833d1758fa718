"""Where adapters go in any architecture, and how they are put there for the length of one pass."""

import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from bbt_ipt.core.adaptation import Adapters, Basis, Factors
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.models.layers.stack import answering_half, find_stack

MOST_DEFAULT_LAYERS = 3
# Keys and values are read from the text, and an expert sees tokens without their positions.
_LEFT_ALONE = re.compile(r"(^|[._])(q|k|v|query|key|value)([._]|$)|expert")

Hook = Callable[[str, Tensor, Tensor], Tensor | None]
"""(a place's name, its input, its output) -> another output, or None."""


class Place(NamedTuple):
    """A linear layer whose output is added to the residual stream."""

    module: nn.Module
    layer: int
    inputs: int
    outputs: int


def find_places(model: Any, half: Any = None) -> dict[str, Place]:
    """In every layer of a stack, by their names in the model. By default it is the stack that forms the answer."""
    stack = getattr(*find_stack(half or answering_half(model)))
    names = {module: name for name, module in model.named_modules()}
    hidden = getattr(model.config.get_text_config(decoder=True), "hidden_size", None)
    places = {}
    for number, layer in enumerate(stack):
        for name, module in layer.named_modules():
            shape = _shape(module)
            if shape and shape[1] == hidden and not _LEFT_ALONE.search(name):
                places[names[module]] = Place(module, number, *shape)
    if not places:
        raise BbtIptError(f"{type(model).__name__} has no linear layers for an adapter. Use --tune prompt.")
    return places


def last_places(places: Mapping[str, Place]) -> dict[str, Place]:
    """Each layer's widest, which ends its feed-forward part. A LoRA subspace acts there."""
    by_layer: dict[int, str] = {}
    for name, place in places.items():
        if place.layer not in by_layer or place.inputs >= places[by_layer[place.layer]].inputs:
            by_layer[place.layer] = name
    return {name: places[name] for name in by_layer.values()}


def fitting(places: Mapping[str, Place], basis: Basis) -> dict[str, Place]:
    for name in basis.places:
        place = places.get(name)
        if place is None or (basis.down[name].shape[1], len(basis.up[name])) != (place.inputs, place.outputs):
            raise BbtIptError(f"The adapter does not fit this model at {name[:200]!r}. Use the model it is for.")
    return {name: places[name] for name in basis.places}


def _shape(module: nn.Module) -> tuple[int, int] | None:
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return (module.in_features, module.out_features) if isinstance(module, nn.Linear) else None


def top_places(places: Mapping[str, Place], layers: int | None = None) -> list[str]:
    """Those of the top layers: by default a quarter of them, and at most three."""
    depth = 1 + max(place.layer for place in places.values())
    layers = layers or min(MOST_DEFAULT_LAYERS, math.ceil(depth / 4))
    return sorted(name for name, place in places.items() if place.layer >= depth - layers)


@contextmanager
def hooked(places: Mapping[str, Place], hook: Hook) -> Iterator[None]:
    """Another thread that runs the same model meanwhile is not affected."""
    owner = threading.get_ident()

    def call(name: str, module: nn.Module, given: tuple[Tensor, ...], output: Any) -> Any:
        if threading.get_ident() != owner:
            return None
        return hook(name, given[0], output)

    with ExitStack() as undo:
        for name, place in places.items():
            undo.callback(place.module.register_forward_hook(partial(call, name)).remove)
        yield


def updating(adapters: Adapters, positions: tuple[int, int] | None = None) -> Hook:
    """Adds each candidate's update to its own share of the tokens.

    With `positions`, (sequences, n), each acts on the last n positions of its sequences alone.
    """
    basis = adapters.basis
    cores = dict(zip(basis.places, adapters.values.unbind(1), strict=True))

    def update(name: str, x: Tensor, output: Tensor) -> Tensor:
        # A layer may lie on another device than the first, or be kept in a higher precision.
        down, core, up = (matrix.to(x) for matrix in (basis.down[name], cores[name], basis.up[name]))
        x = x.reshape(len(adapters), -1, x.shape[-1])
        written = adapters.mix(F.linear(x, down), core)
        if positions:
            length = x.shape[1] // positions[0]
            written = written * (torch.arange(x.shape[1], device=x.device) % length >= length - positions[1])[:, None]
        return output + F.linear(written, up).view(output.shape)

    return update


@torch.no_grad()
def add_to_weights(model: nn.Module, factors: Factors) -> None:
    for name, (down, up) in factors.items():
        layer: Any = model.get_submodule(name)
        change = (up @ down).to(layer.weight.device)
        layer.weight.copy_(layer.weight + (change.T if isinstance(layer, Conv1D) else change))


def with_factors(model: nn.Module, factors: Factors) -> nn.Module:
    """The model itself, which from now on adds the LoRA. Its weights stay as they are."""

    def add(down: Tensor, up: Tensor, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + F.linear(F.linear(given[0], down.to(given[0])), up.to(given[0]))

    for name, pair in factors.items():
        model.get_submodule(name).register_forward_hook(partial(add, *pair))
    return model
