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

from bbt_ipt.core.adaptation import Adapters
from bbt_ipt.core.errors import BbtIptError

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


def find_places(model: Any) -> dict[str, Place]:
    """In every layer of the stack that forms the answer, by their names in the model."""
    half = model.get_decoder() if model.config.is_encoder_decoder else model
    lists = [own for own in half.modules() if isinstance(own, nn.ModuleList)]
    stack = max(lists, key=lambda own: sum(weight.numel() for weight in own.parameters()), default=())
    names = {module: name for name, module in model.named_modules()}
    hidden, places = getattr(model.config.get_text_config(decoder=True), "hidden_size", None), {}
    for number, layer in enumerate(stack):
        for name, module in layer.named_modules():
            if (shape := _shape(module)) and shape[1] == hidden and not _LEFT_ALONE.search(name):
                places[names[module]] = Place(module, number, *shape)
    if not places:
        raise BbtIptError(f"{type(model).__name__} has no linear layers for an adapter. Use --tune prompt.")
    return places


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

    def call(name: str, module: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        return hook(name, given[0], output) if threading.get_ident() == owner else None

    with ExitStack() as undo:
        for name, place in places.items():
            undo.callback(place.module.register_forward_hook(partial(call, name)).remove)
        yield


def updating(adapters: Adapters, positions: tuple[int, int] | None = None) -> Hook:
    """Adds each candidate's update to its own share of the tokens.

    With `positions`, (sequences, n), one candidate acts on the last n positions of each sequence alone.
    """
    basis = adapters.basis
    cores = dict(zip(basis.places, adapters.values.unbind(1), strict=True))

    def update(name: str, x: Tensor, output: Tensor) -> Tensor:
        # A layer may lie on another device than the first, or be kept in a higher precision.
        down, core, up = (own.to(x) for own in (basis.down[name], cores[name], basis.up[name]))
        x = x.reshape(positions[0] if positions else len(adapters), -1, x.shape[-1])
        written = F.linear(x, down) @ core.mT
        if positions:
            written = written * (torch.arange(x.shape[1], device=x.device) >= x.shape[1] - positions[1])[:, None]
        return output + F.linear(written, up).view(output.shape)

    return update
