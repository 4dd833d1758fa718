"""Rows and their answers, laid out so that the model's layers can be run on them one at a time."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.layers.stack import Stack, answering_half, find_stack
from bbt_ipt.models.paths.causal import CausalPath, Heads, within_window
from bbt_ipt.models.paths.packing import additive, attention, common_length, id_tensor
from bbt_ipt.models.tokenizing import Ids

_MOST_TOKENS = 768
_QUERIES_AT_ONCE = 256


class Batch(Protocol):
    """Its states are [tokens, hidden]."""

    def enter(self) -> Tensor: ...

    def run(self, states: Tensor, layer: int) -> Tensor: ...

    def leave(self, states: Tensor) -> Tensor:
        """From the last layer's output to what the head reads."""


class Spot(NamedTuple):
    """Where a row lies, without the tokens that all rows begin with."""

    batch: int
    places: list[int]
    ids: Ids


class Layout(NamedTuple):
    batches: list[Batch]
    spots: list[Spot]
    shared: int
    """So many tokens at the start of the first batch are those that all rows begin with."""


def lay_out(model: FrozenModel, rows: Sequence[Encoded]) -> Layout:
    most_tokens = min(_MOST_TOKENS, model.budget.tokens)
    if isinstance(model.path, CausalPath):
        return _as_trees(model.path, rows, most_tokens)
    return _padded(model, rows, most_tokens)


class _Tree:
    """Sequences that keep their common beginnings once. They must be added in sorted order."""

    def __init__(self, path: CausalPath, trunk: "_Tree | None") -> None:
        self._path = path
        self._trunk = trunk
        self._first_position = len(trunk.ids) if trunk else 0
        self.ids: list[int] = []
        self._depths: list[int] = []
        self._ends: list[int] = []
        """A token is seen by those after it, up to this place."""
        self._last: Ids = ()
        self._last_places: list[int] = []
        self.is_trunk = False
        self.keys_and_values: tuple[Tensor, Tensor] | None = None

    def in_common(self, ids: Ids) -> int:
        return common_length([self._last, ids])

    def add(self, ids: Ids) -> list[int]:
        known = self.in_common(ids)
        places = [*self._last_places[:known], *range(len(self.ids), len(self.ids) + len(ids) - known)]
        self.ids += ids[known:]
        self._depths += range(known, len(ids))
        self._ends += [0] * (len(ids) - known)
        for place in places:
            self._ends[place] = len(self.ids)
        self._last = ids
        self._last_places = places
        return places

    def enter(self) -> Tensor:
        path = self._path
        self._positions = id_tensor(self._depths, path.device) + self._first_position
        self._seen_until = id_tensor(self._ends, path.device)
        states, self._run_layer = path.enter(path.no_prompt(), id_tensor(self.ids, path.device), self._positions)
        return states[0]

    def run(self, states: Tensor, layer: int) -> Tensor:
        return self._run_layer(states[None], layer, self._attend)[0]

    def leave(self, states: Tensor) -> Tensor:
        return self._path.leave(states[None])[0]

    def _attend(self, heads: Heads, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.is_trunk:
            self.keys_and_values = keys, values
        before = self._first_position
        count = len(self.ids)
        if self._trunk and self._trunk.keys_and_values:
            trunk_keys, trunk_values = self._trunk.keys_and_values
            keys = torch.cat([trunk_keys, keys], 1)
            values = torch.cat([trunk_values, values], 1)
        places = torch.arange(-before, count, device=queries.device)
        seen_until = torch.cat([self._seen_until.new_full((before,), count), self._seen_until])
        positions = torch.cat([places[:before] + before, self._positions])
        mixed = []
        for first in range(0, count, _QUERIES_AT_ONCE):
            stop = before + min(count, first + _QUERIES_AT_ONCE)
            asking = slice(before + first, stop)
            visible = (places[:stop] <= places[asking, None]) & (places[asking, None] < seen_until[:stop])
            visible = within_window(visible, positions[asking], positions[:stop], heads.window)
            mask = additive(visible[None, None], 1, queries.dtype)
            some = queries[:, first : stop - before]
            mixed.append(attention(some, keys[:, :stop], values[:, :stop], heads.size, mask, None, heads.cap))
        return torch.cat(mixed, 1)


def _as_trees(path: CausalPath, rows: Sequence[Encoded], most_tokens: int) -> Layout:
    shared = path.shared_tokens(rows)
    trunk = _Tree(path, None) if shared else None
    if trunk:
        trunk.is_trunk = True
        trunk.add(shared)
    trees = [trunk] if trunk else []
    unshared = [row.context[len(shared) :] + row.answers[0][:-1] for row in rows]
    spots: dict[int, Spot] = {}
    for number in sorted(range(len(rows)), key=unshared.__getitem__):
        if not spots or _is_full(trees[-1], unshared[number], most_tokens):
            trees.append(_Tree(path, trunk))
        spots[number] = Spot(len(trees) - 1, trees[-1].add(unshared[number]), unshared[number])
    return Layout(list(trees), [spots[number] for number in range(len(rows))], len(shared))


def _is_full(tree: _Tree, ids: Ids, most_tokens: int) -> bool:
    """A chain of demonstrations stays in one piece, since a new tree would have to read it again."""
    known = tree.in_common(ids)
    is_mostly_known = 2 * known > len(ids) and 2 * known > most_tokens
    return len(tree.ids) + len(ids) - known > most_tokens * (4 if is_mostly_known else 1)


class _Padded:
    """For any architecture. Padding is on the right, where no token of the answering stack can see it."""

    def __init__(self, model: FrozenModel, stack: Stack, read: Sequence[Ids], contexts: Sequence[Ids]) -> None:
        self._model = model
        self._stack = stack
        self._ids = self._pad(read)
        self._contexts = contexts

    def enter(self) -> Tensor:
        self._inputs = {"input_ids": self._ids}
        if self._model.encoder.decoder_lead:
            mask = self._pad([(1,) * len(context) for context in self._contexts])
            encoded = self._model.model.get_encoder()(input_ids=self._pad(self._contexts), attention_mask=mask)
            self._inputs |= {"encoder_hidden_states": encoded[0], "encoder_attention_mask": mask}
        states, self._calls = self._stack.enter(**self._inputs)
        return states.flatten(0, 1)

    def run(self, states: Tensor, layer: int) -> Tensor:
        return self._stack.run(layer, states.unflatten(0, self._ids.shape), self._calls[layer]).flatten(0, 1)

    def leave(self, states: Tensor) -> Tensor:
        return self._stack.leave(states.unflatten(0, self._ids.shape), **self._inputs).flatten(0, 1)

    def _pad(self, sequences: Sequence[Ids]) -> Tensor:
        return pad_sequence([id_tensor(ids, self._model.device) for ids in sequences], batch_first=True)


def _padded(model: FrozenModel, rows: Sequence[Encoded], most_tokens: int) -> Layout:
    stack = Stack(*find_stack(answering_half(model.model)))
    lead = model.encoder.decoder_lead
    shared = 0 if lead else common_length([row.context[:-1] for row in rows])
    read = [(lead or row.context) + row.answers[0][:-1] for row in rows]
    sizes = [len(row.context) + len(row.answers[0]) for row in rows]
    batches: list[Batch] = []
    spots: dict[int, Spot] = {}
    for group in model.path.group(rows, sizes, most_tokens, pads=True):
        width = max(len(read[number]) for number in group)
        for line, number in enumerate(group):
            places = range(line * width + shared, line * width + len(read[number]))
            spots[number] = Spot(len(batches), list(places), read[number][shared:])
        batches.append(_Padded(model, stack, [read[n] for n in group], [rows[n].context for n in group]))
    return Layout(batches, [spots[number] for number in range(len(rows))], shared)
