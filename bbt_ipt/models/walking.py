"""Passes over rows and their answers that stop after each layer, so that its states can be read and changed."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.paths.causal import CausalPath
from bbt_ipt.models.paths.packing import Ragged, id_tensor
from bbt_ipt.models.places import Place, hooked
from bbt_ipt.models.teacher_forcing import TeacherForcing

AfterLayer = Callable[[str, Tensor, Tensor], Tensor | None]
"""(a place's name, what it read, the states after its layer) -> what to add to those. All are [tokens, width]."""


class Walk:
    """The rows' tokens lie end to end, in the stack that forms the answer."""

    offsets: Tensor
    """[tokens]: 0 where an answer's first token is predicted, and negative in the text."""

    def __init__(self, model: FrozenModel, rows: Sequence[Encoded]) -> None:
        self.model = model
        self.targets = id_tensor([token for row in rows for token in row.answers[0]], model.device)

    def run(self, places: Mapping[str, Place], after: AfterLayer) -> Tensor:
        """Gives what the head reads, at the answers. Later runs must have the same places and adapters."""
        raise NotImplementedError

    def at_answers(self, places: Mapping[str, Place]) -> tuple[dict[str, Tensor], Tensor]:
        """The states after each place's layer, and what the head reads."""
        seen: dict[str, Tensor] = {}

        def watch(name: str, _: Tensor, states: Tensor) -> None:
            seen[name] = states[self.offsets.to(states.device) >= 0]

        return seen, self.run(places, watch)


def walk(model: FrozenModel, rows: Sequence[Encoded]) -> Walk:
    return (_PackedWalk if isinstance(model.path, CausalPath) else _StockWalk)(model, rows)


class _StockWalk(Walk):
    def __init__(self, model: FrozenModel, rows: Sequence[Encoded]) -> None:
        super().__init__(model, rows)
        self._batch = batch = TeacherForcing(model, rows)
        first = batch.answering.int().argmax(1, keepdim=True)
        self.offsets = (torch.arange(batch.real.shape[1], device=model.device) - first)[batch.real]

    def run(self, places: Mapping[str, Place], after: AfterLayer) -> Tensor:
        read: dict[str, Tensor] = {}

        def after_block(name: str, _: Tensor, output: Tensor) -> Tensor | None:
            real = self._batch.real.to(output.device)
            change = after(name, read.pop(name).view(*real.shape, -1)[real], output[real])  # some layers flatten rows
            return None if change is None else output.index_put((real,), change.to(output.dtype), accumulate=True)

        with hooked(places, lambda name, x, _: read.__setitem__(name, x)), hooked(places, after_block, blocks=True):
            self._batch.logits(most=1)
        return self._batch.states


class _PackedWalk(Walk):
    """What the rows begin with is there once, and the layers below the first place run once."""

    def __init__(self, model: FrozenModel, rows: Sequence[Encoded]) -> None:
        super().__init__(model, rows)
        assert isinstance(model.path, CausalPath)
        self._path, shared = model.path, model.path.shared_tokens(rows)
        self._shared, own = len(shared), [row.context[len(shared) :] + row.answers[0][:-1] for row in rows]
        self._layout = Ragged([len(ids) for ids in own], model.device)
        self._ids = id_tensor([*shared, *(token for ids in own for token in ids)], model.device)
        self._positions = torch.cat(
            [torch.arange(len(shared), device=model.device), len(shared) + self._layout.positions]
        )
        longest = max(len(row.context) for row in rows)
        firsts = [longest] * len(shared) + [
            len(row.context) - 1 for row, ids in zip(rows, own, strict=True) for _ in ids
        ]
        self.offsets = self._positions - id_tensor(firsts, model.device)
        self._entering: Tensor | None = None

    def run(self, places: Mapping[str, Place], after: AfterLayer) -> Tensor:
        read: dict[str, Tensor] = {}
        names = {place.layer: name for name, place in places.items()}
        with self.model.evaluating(), hooked(places, lambda name, x, _: read.__setitem__(name, x)):
            x, advance = self._path.walk(self._ids, self._positions, self._shared, self._layout)
            if self._entering is None:
                for number in range(min(names)):
                    x = advance(x, number)
                self._entering = x
            x = self._entering
            for number in range(min(names), len(self._path.layers)):
                x = advance(x, number)
                if number in names and (change := after(names[number], read.pop(names[number])[0], x[0])) is not None:
                    x = x + change.to(x.dtype)
            return self._path.leave(x[0, self.offsets >= 0])
