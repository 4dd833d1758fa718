"""Answers a request to measure, with a LoRA's matrices as plain arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn import functional as F

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, Factors, Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.measuring import AtRandom, FromContext, FromContrast, Measurement
from bbt_ipt.core.records import Example, Inputs
from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.layers.stack import answering_half, find_stack
from bbt_ipt.models.measuring.from_context import from_context
from bbt_ipt.models.measuring.from_errors import from_contrast, from_errors, telling_tokens
from bbt_ipt.models.measuring.shelf import Shelf
from bbt_ipt.models.measuring.walk import Walk
from bbt_ipt.models.paths.causal import CausalPath
from bbt_ipt.models.places import Place, last_places

_RANDOM_RANK = 32
_RANDOM_SHARE = 0.1
_SHELF_SHARE_OF_THE_CACHE = 3
_MOST_UNSHARED_TURNS = 12
_LARGEST_HALF = 6e4


@torch.inference_mode()
def measure(model: FrozenModel, candidate: Adaptation, inputs: Inputs, wanted: Measurement) -> files.Arrays:
    """Gives "down/NAME" and "up/NAME" in half precision, and "depth/NAME". They act on top of the candidate."""
    if candidate.prompt_length:
        raise BbtIptError("Directions are measured on top of a LoRA or of the untuned model, not of a soft prompt.")
    places = last_places(model.adapters.places)
    with model.precision_for(candidate):
        factors = model.budget.fit(partial(_measure, model, candidate, inputs, wanted, places))
    return _as_arrays(factors, places)


def _measure(
    model: FrozenModel, candidate: Adaptation, inputs: Inputs, wanted: Measurement, places: Mapping[str, Place]
) -> Factors:
    def encoded(examples: Sequence[Example]) -> list[Encoded]:
        if len(examples) != len(inputs):
            raise BbtIptError("A measurement needs as many examples on its other side as there are rows.")
        return model.encoder.encode(replace(inputs, examples=tuple(examples)), 0)

    rows = encoded(inputs.examples)
    candidate = candidate.to(model.device, model.model.dtype)
    depth = len(getattr(*find_stack(answering_half(model.model))))
    with Shelf(model.budget.cache_bytes // _SHELF_SHARE_OF_THE_CACHE) as shelf, model.evaluating():
        if isinstance(wanted, FromContrast):
            worse = encoded(wanted.worse)
            weights = telling_tokens([row.answers[0] for row in rows], [row.answers[0] for row in worse])
            return from_contrast(Walk(model, rows + worse, candidate, shelf), places, depth, weights) if weights else {}
        walk = Walk(model, rows, candidate, shelf)
        if isinstance(wanted, FromContext):
            taught = wanted.teacher
            if not isinstance(model.path, CausalPath):
                taught = tuple(map(_with_few_turns, taught, inputs.examples))
            teacher = Walk(model, encoded(taught), Prompts.none(model.info.hidden_size), shelf)
            return from_context(walk, teacher, places, wanted)
        if isinstance(wanted, AtRandom):
            return _at_random(walk, places, wanted.seed)
        originals = [row.answers[0] for row in encoded(wanted.originals)] if wanted.originals else []
        return from_errors(walk, places, depth, originals)


def _with_few_turns(taught: Example, plain: Example) -> Example:
    """For a model whose rows can't share their beginnings, so that each pays for all of its demonstrations."""
    surplus = (len(taught.earlier) - len(plain.earlier) - _MOST_UNSHARED_TURNS) // 2 * 2
    if surplus <= 0:
        return taught
    first = int(taught.earlier[0][0] == "system")
    return replace(taught, earlier=taught.earlier[:first] + taught.earlier[first + surplus :])


def _at_random(walk: Walk, places: Mapping[str, Place], seed: int) -> Factors:
    """Each writes a fixed share of what its layer does."""
    factors: Factors = {}
    generator = torch.Generator().manual_seed(seed)
    number = walk.numbers[-1]
    answering = [p for row, spot in enumerate(walk.spots) if spot.batch == number for p in walk.answer_places(row)]
    for name, place in places.items():
        outlet = walk.try_layer(place)
        read = walk.read(number)[answering]
        written = walk.written_sizes(number)[answering].median() * place.outputs**0.5
        down = torch.randn(_RANDOM_RANK, place.inputs, generator=generator).to(read.device)
        up = torch.randn(place.outputs, _RANDOM_RANK, generator=generator).to(read.device)
        factors[name] = down, up * _RANDOM_SHARE * written / (read @ down.T @ up.T).norm(dim=1).median()
        walk.go_on_with(place, replace(outlet, gain=None), down, up * 0)
    return factors


def _as_arrays(factors: Factors, places: Mapping[str, Place]) -> files.Arrays:
    """All get the same rank, and the two matrices of each the same size, which half precision needs."""
    arrays: files.Arrays = {}
    rank = max((len(down) for down, _ in factors.values()), default=0)
    for name, (down, up) in factors.items():
        balance = (up.norm(dim=0) / down.norm(dim=1)).sqrt().nan_to_num(1.0, 1.0).clamp(min=1e-12)
        missing = rank - len(down)
        sides = {"down/": F.pad(down * balance[:, None], (0, 0, 0, missing)), "up/": F.pad(up / balance, (0, missing))}
        for side, matrix in sides.items():
            finite = matrix.nan_to_num(0.0, 0.0, 0.0).clamp(-_LARGEST_HALF, _LARGEST_HALF)
            arrays[side + name] = finite.half().cpu().numpy()
        arrays[f"depth/{name}"] = np.array([places[name].layer], np.float32)
    return arrays
