"""The keys and values of the answers that are being generated, within a limit of memory."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.models.layers.head import soft_capped
from bbt_ipt.models.paths.causal import Attend, Heads, Prefix
from bbt_ipt.models.paths.packing import by_head

_GROWTH = 16


class KeyValues:
    """[slots, heads, positions, head] for each layer. The slots in use are always the first.

    A `common` prefix is kept once for all slots, whose own positions then count from its end.
    """

    def __init__(self, most_tokens: int, common: Prefix | None) -> None:
        self.most_tokens = most_tokens
        self.offset = common.length if common else 0
        self._common = common
        self._slots = 0
        self._length = 0
        self._tensors: dict[tuple[int, int], Tensor] = {}

    def make_room(self, slots: int, length: int) -> None:
        """What lies beyond these may be lost."""
        if slots <= self._slots and length <= self._length:
            return
        self._length = length + _GROWTH
        self._slots = max(slots, min(self._slots, self.most_tokens // self._length))
        for key, old in self._tensors.items():
            kept = old[: self._slots, :, : self._length]
            self._tensors[key] = self._new_like(old)
            self._tensors[key][: len(kept), :, : kept.shape[2]] = kept

    def keep(self, first_slot: int, layer: int, *keys_and_values: Tensor) -> None:
        for side, new in enumerate(keys_and_values):
            if (layer, side) not in self._tensors:
                self._tensors[layer, side] = self._new_like(new)
            self._tensors[layer, side][first_slot : first_slot + len(new), :, : new.shape[2]] = new

    def move(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in self._tensors.values():
            tensor[targets] = tensor[sources]

    def attention(self, positions: Tensor, last_position: int) -> Attend:
        """For one step, in which each slot in use writes at its position."""
        slots = torch.arange(len(positions), device=positions.device)
        own_positions = positions - self.offset
        length = last_position + 1 - self.offset

        @cache
        def visible(window: int | None) -> Tensor:
            distances = positions[:, None] - torch.arange(last_position + 1, device=positions.device)
            return ((distances >= 0) & (distances < (window or last_position + 1)))[:, None, None]

        def attend(heads: Heads, queries: Tensor, *new: Tensor) -> Tensor:
            keys, values = (self._tensors[heads.layer, side] for side in range(2))
            shape = (len(slots), keys.shape[1], -1, heads.size)  # queries that share a key's head go side by side
            for cached, side in zip((keys, values), new, strict=True):
                cached[slots, :, own_positions] = side.reshape(shape)[:, :, 0]
            keys, values = (cached[: len(slots), :, :length] for cached in (keys, values))
            if self._common or heads.cap:
                mixed = self._attend_in_parts(heads, queries.reshape(shape), keys, values, visible(heads.window))
            else:
                mixed = F.scaled_dot_product_attention(queries.reshape(shape), keys, values, visible(heads.window))
            return mixed.reshape(queries.shape)

        return attend

    def _attend_in_parts(self, heads: Heads, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        common_keys, common_values = self._common_part(heads) if self._common else (keys[0, :, :0], values[0, :, :0])
        logits = torch.cat([torch.einsum("shgd,hpd->shgp", queries, common_keys), queries @ keys.mT], -1)
        weights = soft_capped(logits * heads.size**-0.5, heads.cap).masked_fill_(~visible, -torch.inf).softmax(-1)
        to_common, to_own = weights.split([self.offset, keys.shape[2]], -1)
        return torch.einsum("shgp,hpd->shgd", to_common, common_values) + to_own @ values

    def _common_part(self, heads: Heads) -> list[Tensor]:
        assert self._common
        return [by_head(side, heads.size)[0] for side in self._common.keys_and_values[heads.layer]]

    def _new_like(self, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(self._slots, tensor.shape[1], self._length, tensor.shape[3])
