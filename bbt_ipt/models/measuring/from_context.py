"""Directions that stand in for a context, which the teacher reads and the student does not.

Both go up through the layers side by side. At each, a ridge regression maps what the layer's last linear map reads to
what the student's residual stream still lacks. The student goes on with that fit applied, so each layer mends what
those below it left. PatchKV and "Transmuting prompts into weights" are close relatives; the docs cite them.
"""

from collections import defaultdict
from collections.abc import Mapping
from difflib import SequenceMatcher

import torch
from torch import Tensor

from bbt_ipt.core.adaptation import Factors
from bbt_ipt.core.measuring import FromContext
from bbt_ipt.core.progress import track
from bbt_ipt.models.measuring.fitting import Aim, Targets, at, fit_tried_layer, targets_of
from bbt_ipt.models.measuring.ridge import Ridge
from bbt_ipt.models.measuring.walk import Walk
from bbt_ipt.models.paths.packing import common_length, id_tensor
from bbt_ipt.models.places import Place
from bbt_ipt.models.tokenizing import Ids


def from_context(student: Walk, teacher: Walk, places: Mapping[str, Place], wanted: FromContext) -> Factors:
    aims, sources = _aligned(student, teacher, wanted.is_reworded)
    targets = targets_of(student, aims)
    ridge = Ridge(wanted.most_rank)
    factors: Factors = {}

    def lacking(number: int) -> Tensor:
        return _lacking(student.tried(number), targets[number], teacher, sources[number])

    with track("Measuring directions from the context", len(places)) as update:
        for name, place in places.items():
            teacher.advance_to(place.layer + 1)
            outlet = student.try_layer(place)
            factors[name] = fit_tried_layer(student, targets, outlet, ridge, lacking)
            student.go_on_with(place, outlet, *factors[name])
            update(len(factors), "")
    return factors


_Sources = dict[int, list[tuple[int, int]]]
"""For one of the student's batches, by the teacher's batch: an aim's number, and the place of the same token there."""


def _aligned(student: Walk, teacher: Walk, is_reworded: bool) -> tuple[list[Aim], list[_Sources]]:
    """A token that several rows share counts once."""
    matches: dict[tuple[int, int], tuple[Aim, int]] = {}
    for row, (ours, theirs) in enumerate(zip(student.spots, teacher.spots, strict=True)):
        answer_tokens = len(student.rows[row].answers[0])
        for our_distance, their_distance in _same_tokens(ours.ids[::-1], theirs.ids[::-1], is_reworded):
            aim = Aim(ours.places[-1 - our_distance], row, our_distance < answer_tokens)
            if aim.is_answer or (ours.batch, aim.place) not in matches:
                matches[ours.batch, aim.place] = aim, theirs.places[-1 - their_distance]
    sources: list[_Sources] = [defaultdict(list) for _ in student.numbers]
    counts = [0] * len(sources)
    for (batch, _), (aim, source) in matches.items():
        sources[batch][teacher.spots[aim.row].batch].append((counts[batch], source))
        counts[batch] += 1
    return [aim for aim, _ in matches.values()], sources


def _same_tokens(ours: Ids, theirs: Ids, is_reworded: bool) -> list[tuple[int, int]]:
    """The places in two rows, both given backwards, at which the student is to be like the teacher.

    A row ends alike for both. Where it is reworded, the last of the other words are paired, and so is the question.
    """
    alike = common_length([ours, theirs])
    pairs = [(distance, distance) for distance in range(alike)]
    if is_reworded and alike < min(len(ours), len(theirs)):
        first = alike + 1
        matcher = SequenceMatcher(None, ours[first:], theirs[first : len(ours)], autojunk=False)
        question = matcher.find_longest_match()
        pairs.append((alike, alike))
        pairs += [(first + question.a + n, first + question.b + n) for n in range(question.size)]
    return pairs


def _lacking(states: Tensor, targets: Targets, teacher: Walk, sources: _Sources) -> Tensor:
    ours = at(states, targets.aimed_places)
    theirs = torch.empty_like(ours)
    for batch, pairs in sources.items():
        numbers, places = id_tensor(pairs, ours.device).T
        theirs[numbers] = at(teacher.states(batch), places)
    return theirs - ours
