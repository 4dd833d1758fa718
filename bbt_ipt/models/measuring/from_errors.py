"""Directions that make some words likelier, in the top layers. A move there is taken to reach the head as it is."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher

import torch
from torch import Tensor

from bbt_ipt.core.adaptation import Factors
from bbt_ipt.core.progress import track
from bbt_ipt.models.measuring.fitting import Aim, Targets, at, fit_tried_layer, targets_of
from bbt_ipt.models.measuring.linear_head import LinearHead
from bbt_ipt.models.measuring.outlet import Outlet
from bbt_ipt.models.measuring.ridge import Ridge
from bbt_ipt.models.measuring.walk import Walk
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.places import Place
from bbt_ipt.models.tokenizing import Ids

_LAYERS = 8
_MOST_RANK = 16
_STEPS = (0.25, 0.5, 1.0, 2.0, 4.0)
_SHRINKAGE = 0.5
_CONTRAST_NATS = 16.0
"""About what it takes for a greedy answer to use a word that it would not have."""
_SHARE_OF_THE_MOST = 0.6
_LEAST_EVIDENCE = 5.0
"""McNemar's statistic. A word that has no bearing on the reward reaches it one time in forty."""


def from_errors(walk: Walk, places: Mapping[str, Place], depth: int, originals: Sequence[Ids]) -> Factors:
    """Boosting, with a layer for each round: each fits the errors that those below it have left."""
    top = dict(list(places.items())[-_LAYERS:])
    factors: Factors = {}
    ridge = Ridge(_MOST_RANK)
    with track("Measuring directions from the errors", depth + len(top)) as update:
        for layer in range(min(place.layer for place in top.values())):
            walk.advance_to(layer + 1)
            update(layer + 1, "")
        targets, head = _read_answers(walk, top, depth)
        if originals:
            head.hold(_by_batch(walk, list(map(kept_tokens, (row.answers[0] for row in walk.rows), originals))))

        def logits_now(number: int) -> Tensor:
            moved = at(walk.tried(number), targets[number].aimed_places) - walk.shelf["before", name, number]
            return head.logits(number) + head.effect(number, moved)

        for name, place in top.items():
            outlet = walk.try_layer(place)
            down, up = fit_tried_layer(walk, targets, outlet, ridge, lambda n: head.remedy(n, logits_now(n)))
            losses = torch.zeros(len(_STEPS))
            for number in (number for number, target in enumerate(targets) if target.aimed):
                logits = logits_now(number)
                effect = head.effect(number, _move_by(down, up, walk, number, targets[number], outlet))
                losses += torch.stack([head.losses(number, logits + step * effect).sum() for step in _STEPS]).cpu()
            factors[name] = down, up * _STEPS[int(losses.argmin())] * _SHRINKAGE
            walk.go_on_with(place, outlet, *factors[name])
            update(depth + len(factors), "")
    return factors


def kept_tokens(rewritten: Ids, original: Ids) -> list[bool]:
    """Those that the rewriting left alone. The first one after a change is part of that change."""
    is_kept = [False] * len(rewritten)
    for first, first_of_original, length in SequenceMatcher(None, rewritten, original, False).get_matching_blocks():
        follows_a_change = first > 0 or first_of_original > 0
        for place in range(first + 1 if follows_a_change else first, first + length):
            is_kept[place] = True
    return is_kept


def _move_by(down: Tensor, up: Tensor, walk: Walk, number: int, targets: Targets, outlet: Outlet) -> Tensor:
    change = at(walk.read(number), targets.aimed_places) @ down.T @ up.T
    return outlet.effect(change, at(walk.written_sizes(number), targets.aimed_places))


def _read_answers(walk: Walk, places: Mapping[str, Place], depth: int) -> tuple[list[Targets], LinearHead]:
    """Goes on to the head and comes back. The states after each place's layer stay on the shelf, as "before"."""
    rows = range(len(walk.rows))
    targets = targets_of(walk, (Aim(place, row) for row in rows for place in walk.answer_places(row)))
    right = _by_batch(walk, [row.answers[0] for row in walk.rows])
    walk.advance_to(min(place.layer for place in places.values()))
    marked = walk.mark()
    for name, place in places.items():
        walk.advance_to(place.layer + 1)
        for number in right:
            walk.shelf["before", name, number] = at(walk.states(number), targets[number].aimed_places)
    walk.advance_to(depth)
    head = LinearHead(walk, targets, right)
    walk.go_back(marked)
    return targets, head


def _by_batch(walk: Walk, by_row: Sequence[Sequence[int]]) -> dict[int, Tensor]:
    """A number for each token of each answer, in the order of the batches' aims."""
    joined: dict[int, list[int]] = defaultdict(list)
    for spot, numbers in zip(walk.spots, by_row, strict=True):
        joined[spot.batch] += numbers
    return {batch: id_tensor(numbers, walk.model.device) for batch, numbers in joined.items()}


def telling_tokens(better: Sequence[Ids], worse: Sequence[Ids]) -> dict[int, float]:
    """Those that stand far more often in one side of the pairs than in the other, with weights from -1 to 1."""
    pairs = [(set(one), set(other)) for one, other in zip(better, worse, strict=True)]
    only_better = Counter(token for one, other in pairs for token in one - other)
    only_worse = Counter(token for one, other in pairs for token in other - one)
    counts = only_better + only_worse
    leads = {token: (only_better[token] - only_worse[token]) / count**0.5 for token, count in counts.items()}
    most = max(map(abs, leads.values()), default=0.0)
    least = max(_LEAST_EVIDENCE, _SHARE_OF_THE_MOST * most**2)
    return {token: lead / most for token, lead in leads.items() if lead**2 >= least}


def from_contrast(walk: Walk, places: Mapping[str, Place], depth: int, weights: Mapping[int, float]) -> Factors:
    """Sampled answers are mostly chance, so nothing else of them is imitated. A word is urged only until it is said."""
    name, place = list(places.items())[-1]
    targets, head = _read_answers(walk, {name: place}, depth)
    urged = {token: _CONTRAST_NATS * weight for token, weight in weights.items() if weight > 0}
    curbed = {token: _CONTRAST_NATS * weight for token, weight in weights.items() if weight < 0}
    answers = (row.answers[0] for row in walk.rows)
    is_due = _by_batch(walk, [[urged.keys().isdisjoint(ids[:n]) for n in range(len(ids))] for ids in answers])

    def wanted(number: int) -> Tensor:
        urging = head.moving(number, urged)
        return urging * is_due[number].to(urging.device)[:, None] + head.moving(number, curbed)

    return {name: fit_tried_layer(walk, targets, walk.try_layer(place), Ridge(_MOST_RANK), wanted)}
