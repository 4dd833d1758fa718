"""The fast path for any causal model whose attention goes through transformers' `AttentionInterface`.

Its layers run as they are written. Only their attention comes back to us.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from bbt_ipt.models.layers.stack import Stack, answering_half, find_stack, shallow_copy
from bbt_ipt.models.paths.causal import Attend, CausalPath, Heads, RunLayer
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.tokenizing import Ids

_OUR_ATTENTION = "bbt_ipt"


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    mix: Callable[..., Tensor] | None = None,
    **named: Any,
) -> tuple[Tensor, None]:
    """transformers hands [K, heads, tokens, head] over, and wants [K, tokens, heads, head] back."""
    if mix is None:  # only the shape of the output is of interest
        return q.transpose(1, 2), None
    if named.get("s_aux") is not None:
        raise ValueError("its attention has sinks")
    size = q.shape[-1]
    q = q * ((named.get("scaling") or size**-0.5) * size**0.5)
    flat = (side.transpose(1, 2).flatten(2) for side in (q, k, v))
    return mix(size, named.get("sliding_window"), named.get("softcap"), *flat).unflatten(-1, (-1, size)), None


AttentionInterface.register(_OUR_ATTENTION, _attention)


def _attending_here(module: nn.Module, config: Any) -> nn.Module:
    """A twin that has this config. It shares the original's linear layers, and so whatever is hooked to those."""
    if not any(hasattr(part, "config") for part in module.modules()):
        return module
    twin = shallow_copy(module)
    twin._modules = {name: child and _attending_here(child, config) for name, child in twin._modules.items()}
    if hasattr(twin, "config"):
        twin.config = config
    return twin


class StockLayersPath(CausalPath):
    def __init__(self, model: Any, decoder_lead: Ids) -> None:
        super().__init__(model, decoder_lead)
        owner, name = find_stack(answering_half(model))
        config: Any = copy.deepcopy(owner.config)
        config._attn_implementation = _OUR_ATTENTION
        self._stack = Stack(_attending_here(owner, config), name)
        self.layers = self._stack.layers
        self._any_token = id_tensor([[0]], self.device)
        self._stack.enter(input_ids=self._any_token)  # it learns what the layers return

    def enter(self, prompts: Tensor, ids: Tensor, positions: Tensor) -> tuple[Tensor, RunLayer]:
        if prompts.shape[1]:
            x, calls = self._stack.enter(inputs_embeds=self.embedded(prompts, ids), position_ids=positions[None])
        else:  # some models look their tokens up again in each layer
            x, calls = self._stack.enter(input_ids=ids.expand(len(prompts), -1), position_ids=positions[None])

        def run(x: Tensor, number: int, attend: Attend, readers: Tensor | None = None) -> Tensor:
            def mix(size: int, window: int | None, cap: float | None, *qkv: Tensor) -> Tensor:
                return attend(Heads(number, size, window, cap), *qkv)

            x = self._stack.run(number, x, calls[number], mix=mix)
            return x if readers is None else x.index_select(1, readers)

        return x, run

    def leave(self, x: Tensor) -> Tensor:
        return self._stack.leave(x, input_ids=self._any_token)
