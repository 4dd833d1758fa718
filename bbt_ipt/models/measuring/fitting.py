"""Fits a LoRA at one place, so that the residual stream after its layer moves as is wanted at some tokens."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.models.measuring.outlet import Outlet
from bbt_ipt.models.measuring.ridge import Ridge, Samples
from bbt_ipt.models.measuring.walk import Walk
from bbt_ipt.models.paths.packing import id_tensor

_WEIGHT_OUTSIDE_ANSWERS = 0.5


class Aim(NamedTuple):
    """A token at which the stream is to move."""

    place: int
    row: int
    is_answer: bool = True


class Targets(NamedTuple):
    """One batch's tokens in a fit. The first `aimed` are to move, and the others to stay as they are."""

    places: Tensor
    rows: Tensor
    weights: Tensor
    aimed: int

    @property
    def aimed_places(self) -> Tensor:
        return self.places[: self.aimed]


def targets_of(walk: Walk, aims: Iterable[Aim]) -> list[Targets]:
    """For each batch. Aims keep their order."""
    aimed: list[list[Aim]] = [[] for _ in walk.numbers]
    for aim in aims:
        aimed[walk.spots[aim.row].batch].append(aim)
    owners: list[dict[int, int]] = [{} for _ in walk.numbers]
    owners[0] = dict.fromkeys(range(walk.shared), -1)
    for row, spot in enumerate(walk.spots):
        owners[spot.batch] |= dict.fromkeys(spot.places, row)
    device = walk.model.device
    targets = []
    for moving, rows in zip(aimed, owners, strict=True):
        taken = {aim.place for aim in moving}
        tokens = moving + [Aim(place, row, False) for place, row in rows.items() if place not in taken]
        weights = torch.tensor([[1.0 if token.is_answer else _WEIGHT_OUTSIDE_ANSWERS] for token in tokens])
        places, numbers, _ = id_tensor(tokens, device).T
        targets.append(Targets(places, numbers, weights.to(device), len(moving)))
    return targets


def fit_tried_layer(
    walk: Walk, targets: list[Targets], outlet: Outlet, ridge: Ridge, wanted: Callable[[int], Tensor]
) -> tuple[Tensor, Tensor]:
    """`wanted` takes a batch's number, and gives the move of the stream at its aimed tokens."""
    for number, tokens in enumerate(targets):
        if tokens.aimed:
            sizes = walk.written_sizes(number)
            move = wanted(number).to(sizes.device)
            walk.shelf["wanted", number] = outlet.cause(move, sizes[tokens.aimed_places.to(sizes.device)])
    width = walk.tried(0).shape[1]

    def parts() -> Iterator[Samples]:
        for number, tokens in enumerate(targets):
            read = walk.read(number)
            places, rows, weights = (field.to(read.device) for field in (tokens.places, tokens.rows, tokens.weights))
            change = walk.shelf["wanted", number] if tokens.aimed else read.new_zeros(0, width)
            yield Samples(read[places], F.pad(change, (0, 0, 0, len(places) - tokens.aimed)), weights, rows)

    return ridge.fit(parts)


def at(states: Tensor, places: Tensor) -> Tensor:
    """A layer may lie on another device than the first."""
    return states[places.to(states.device)].float()
