"""Generates a whole population's answers in one batch, which finished answers leave and waiting ones join.

All candidates share the model's weights, so a step is one large product and a thin one, whatever the population.
"""

import random
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.records import Decoding
from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.paths.causal import CausalPath, Prefix
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.products import spare_rows

_GROWTH = 32
_USUAL_ANSWER_TOKENS = 96
_CACHE_BYTES_PER_BUDGET_TOKEN = 200_000
"""On a CPU that makes about 300 MB. Like the budget, it follows a GPU's free memory and halves when that runs out."""
_BUDGET_TOKENS_PER_SLOT = 12
_UNITS_PER_BATCH = 4


class _Answer(NamedTuple):
    candidate: int
    row: int
    first_position: int
    tokens: list[int]
    dice: random.Random


class _Cache:
    """Keys and values, [slots, heads, positions, head] for each layer. The slots in use are always the first."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._tensors: dict[tuple[int, int], Tensor] = {}

    def keep(self, first_slot: int, layer: int, *pair: Tensor) -> None:
        for side, new in enumerate(pair):
            if (layer, side) not in self._tensors:
                self._tensors[layer, side] = new.new_zeros(self._slots, new.shape[1], 0, new.shape[3])
            self._reaching(layer, side, new.shape[2])[first_slot : first_slot + len(new), :, : new.shape[2]] = new

    def move(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in self._tensors.values():
            tensor[targets] = tensor[sources]

    def attention(self, positions: Tensor, length: int, spare: int) -> Callable[..., Tensor]:
        """For one step, in which each slot in use writes at its position. `spare` rows follow, which have no slot."""
        slots = torch.arange(len(positions), device=positions.device)
        visible = (torch.arange(length, device=positions.device) <= positions[:, None])[:, None, None]

        def attend(layer: int, queries: Tensor, *pair: Tensor) -> Tensor:
            keys, values = (self._reaching(layer, side, length) for side in range(2))
            shape = (len(slots), keys.shape[1], -1, keys.shape[3])  # queries that share a key's head go side by side
            for cached, new in zip((keys, values), pair, strict=True):
                cached[slots, :, positions] = new.reshape(shape)[:, :, 0]
            keys, values = (cached[: len(slots), :, :length] for cached in (keys, values))
            return F.scaled_dot_product_attention(queries.reshape(shape), keys, values, visible).reshape(queries.shape)

        def attend_without_spares(layer: int, *qkv: Tensor) -> Tensor:
            return F.pad(attend(layer, *(side[:, :-spare] for side in qkv)), (0, 0, 0, spare))

        return attend_without_spares if spare else attend

    def _reaching(self, layer: int, side: int, length: int) -> Tensor:
        if (missing := length - self._tensors[layer, side].shape[2]) > 0:
            self._tensors[layer, side] = F.pad(self._tensors[layer, side], (0, 0, 0, missing + _GROWTH))
        return self._tensors[layer, side]


class Decoder:
    def __init__(
        self,
        path: CausalPath,
        candidates: Adaptation,
        acting: Callable[[Adaptation], AbstractContextManager[Tensor]],
        decoding: Decoding,
    ) -> None:
        """`acting` puts some candidates in force, and yields their soft prompts."""
        self._path, self._candidates, self._acting, self._decoding = path, candidates, acting, decoding

    def run(self, rows: Sequence[Encoded], stops: Sequence[int], budget: int) -> list[list[list[int]]]:
        """[K][N] tokens, each with its end token unless it was cut."""
        slots = self._slots(rows, budget)
        shared = self._path.shared_tokens(rows)
        waiting, cache = self._units(rows, len(shared), slots, budget), _Cache(slots)
        prefixes: dict[range, Prefix] = {}
        made: list[list[list[int]]] = [[[] for _ in rows] for _ in range(len(self._candidates))]
        active: list[_Answer] = []
        while waiting or active:
            if waiting and len(active) + len(waiting[0][0]) * len(waiting[0][1]) <= slots:
                candidates, numbers = waiting.popleft()
                with self._acting(self._chosen(candidates)) as prompts:
                    if candidates not in prefixes:
                        prefixes = {candidates: self._path.begin(prompts, id_tensor(shared, self._path.device))}
                    keep = partial(cache.keep, len(active))
                    logits = self._path.prefill(prefixes[candidates], len(shared), [rows[n] for n in numbers], keep)
                lead = prompts.shape[1]
                moved = [
                    _Answer(
                        k,
                        n,
                        lead + len(rows[n].context),
                        made[k][n],
                        random.Random(f"{self._decoding.seed} {rows[n].context}"),
                    )
                    for k, n in product(candidates, numbers)
                ]
                active += moved
            else:
                moved, logits = active, self._step(active, cache)
            for answer, token in zip(moved, self._pick(logits, moved), strict=True):
                answer.tokens.append(token)
            active = self._unfinished(active, stops, cache)
        return made

    def _step(self, active: list[_Answer], cache: _Cache) -> Tensor:
        ends = [answer.first_position + len(answer.tokens) - 1 for answer in active]
        spare = spare_rows(len(active), self._path.device, self._path.model.dtype)
        rows = active + active[-1:] * spare
        tokens, positions = id_tensor([[answer.tokens[-1] for answer in rows], ends + [0] * spare], self._path.device)
        with self._acting(self._chosen([answer.candidate for answer in rows])):
            attend = cache.attention(positions[: len(active)], max(ends) + 1, spare)
            return self._path.step(tokens, positions, attend)[: len(active)]

    def _chosen(self, numbers: Sequence[int]) -> Adaptation:
        values = self._candidates.values
        is_shared = len(set(numbers)) == 1
        return self._candidates.with_values(
            values[numbers[0], None] if is_shared else values[id_tensor(numbers, values.device)]
        )

    def _pick(self, logits: Tensor, answers: list[_Answer]) -> list[int]:
        if temperature := self._decoding.temperature:
            sums = (logits.float() / temperature).softmax(-1).cumsum(-1)
            throws = sums.new_tensor([[answer.dice.random()] for answer in answers]) * sums[:, -1:]
            return torch.searchsorted(sums, throws)[:, 0].tolist()
        return (logits.float().numpy() if logits.is_cpu else logits).argmax(-1).tolist()  # numpy's is far quicker

    def _unfinished(self, active: list[_Answer], stops: Sequence[int], cache: _Cache) -> list[_Answer]:
        """The last answers fill the slots of those that have ended, so little is copied."""
        going = [a.tokens[-1] not in stops and len(a.tokens) < self._decoding.max_new_tokens for a in active]
        count = sum(going)
        holes = [slot for slot in range(count) if not going[slot]]
        fillers = [slot for slot in range(count, len(active)) if going[slot]]
        if holes:
            cache.move(*id_tensor([fillers, holes], self._path.device))
        source = dict(zip(holes, fillers, strict=True))
        return [active[source.get(slot, slot)] for slot in range(count)]

    def _slots(self, rows: Sequence[Encoded], budget: int) -> int:
        config, wanted = self._path.model.config, self._decoding.max_new_tokens
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        token_bytes = 2 * len(self._path.layers) * heads * self._path.head_size * self._path.model.dtype.itemsize
        length = self._candidates.prompt_length + max(len(row.context) for row in rows)
        length += max(min(wanted, _USUAL_ANSWER_TOKENS), wanted // 2)
        fitting = budget * _CACHE_BYTES_PER_BUDGET_TOKEN // (token_bytes * length)
        return max(1, min(fitting, budget // _BUDGET_TOKENS_PER_SLOT, len(rows) * len(self._candidates)))

    def _units(self, rows: Sequence[Encoded], shared: int, slots: int, budget: int) -> deque[tuple[range, list[int]]]:
        """Candidates and rows that are read together. Those in a row with the same candidates share their prefix."""
        most, everyone = max(1, slots // _UNITS_PER_BATCH), range(len(self._candidates))
        sizes = [max(len(row.context) - shared, -(-budget // most)) for row in rows]
        at_once, groups = max(1, budget // (sum(sizes) + shared // 2)), self._path.group(rows, sizes, budget)
        return deque(
            (everyone[first : first + at_once], numbers) for first in everyone[::at_once] for numbers in groups
        )
