"""Directions for a LoRA, measured from a task's own rows by forward passes.

Each is a low-rank ridge regression, from what a layer's last linear map reads to what the residual stream still lacks
after that layer. The pass goes on with the fit applied, so each layer mends what those below it left.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, Factors
from bbt_ipt.core.records import Example, Inputs
from bbt_ipt.models.encoding import Encoded, Ids
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.linear_head import LinearHead
from bbt_ipt.models.paths.packing import common_length, id_tensor
from bbt_ipt.models.places import Place, hooked, last_places
from bbt_ipt.models.products import quick_products
from bbt_ipt.models.ridge import Fitted, low_rank_ridge
from bbt_ipt.models.walking import Walk, walk

RANDOM_RANK = 32
_MOST_TOKENS, _MOST_ANSWER_TOKENS = 4000, 192
_ERROR_LAYERS, _ERROR_STEP = 8, 0.5
_STEPS = (0.25, 0.5, 1.0, 2.0, 4.0)
_RANDOM_SHARE = 0.1
_CONTRAST_NATS = 16.0
"""About what it takes for a greedy answer to use a word that it would not have."""
_SHARE_OF_THE_MOST = 0.6
_LEAST_EVIDENCE = 5.0
"""McNemar's statistic. A word that has no bearing on the reward reaches it one time in forty."""

Fit = Callable[[Tensor], Fitted]
"""Of a change of the states at the answers."""


@torch.inference_mode()
def measure(model: FrozenModel, candidate: Adaptation, inputs: Inputs, what: str, seed: int) -> files.Arrays:
    """Gives "down/NAME" and "up/NAME" in half precision, and "depth/NAME", on top of the candidate.

    "errors" makes the rows' answers likelier, and "random" takes only its scale from the rows. The other two take each
    row twice. With "context" the second half has more in front, and the model is made to read the first as it does
    those. With "contrast" the second half has worse answers, and the words that tell the halves apart are moved.
    """
    model = model.rounded if candidate.approximate and model.info.search_dtype else model
    return model.budget.fit(partial(_measure, model, candidate, inputs, what, seed))


def _measure(model: FrozenModel, candidate: Adaptation, inputs: Inputs, what: str, seed: int) -> files.Arrays:
    places, rows = last_places(model.adapters.places), model.encoder.encode(inputs, 0)
    rows = [row._replace(answers=(row.answers[0][:_MOST_ANSWER_TOKENS],)) for row in rows]
    half, top = len(rows) // 2, list(places.items())[-_ERROR_LAYERS:]
    with quick_products(model.device):
        if what == "context":
            rows, taught = _fitting(model, rows[:half]), list(zip(rows[half:], inputs.examples[half:], strict=True))
            wanted = _teachers_states(model, places, taught[: len(rows)])
        with model.acting(candidate.to(model.device, model.model.dtype)):
            if what == "context":
                factors = _follow(walk(model, rows), places, lambda name, states, fit: fit(wanted[name] - states))
            elif what == "errors":
                factors = _from_errors(dict(top), walk(model, _fitting(model, rows)))
            elif what == "contrast":
                factors = _from_contrast(model, dict(top[-1:]), rows[:half], rows[half:])
            else:
                factors = _random(places, walk(model, _fitting(model, rows)), seed)
    arrays: files.Arrays = {}
    for name, (down, up) in factors.items():
        balance = (up.norm(dim=0) / down.norm(dim=1)).sqrt().nan_to_num(1.0, 1.0).clamp(min=1e-12)
        sides = {"down/": down * balance[:, None], "up/": up / balance}
        arrays |= {
            side + name: x.nan_to_num(0.0, 0.0, 0.0).clamp(-6e4, 6e4).half().cpu().numpy() for side, x in sides.items()
        }
        arrays[f"depth/{name}"] = np.array([places[name].layer], np.float32)
    return arrays


def _fitting(model: FrozenModel, rows: list[Encoded]) -> list[Encoded]:
    shared = common_length([row.context for row in rows])
    sizes = accumulate(len(row.context) - shared + len(row.answers[0]) for row in rows)
    return rows[: max(1, sum(size <= min(_MOST_TOKENS, 3 * model.budget.tokens) for size in sizes))]


def _follow(batch: Walk, places: Mapping[str, Place], choose: Callable[[str, Tensor, Fit], Fitted]) -> Factors:
    """`choose` takes a place's name, the states after its layer, and a function that fits a change of those."""
    factors: Factors = {}

    def after_layer(name: str, x: Tensor, states: Tensor) -> Tensor:
        answering, x = batch.offsets.to(states.device) >= 0, x.float()
        down, up, _ = choose(name, states[answering].float(), partial(low_rank_ridge, x[answering], x[~answering]))
        factors[name] = down, up
        return F.linear(F.linear(x, down), up)

    batch.run(places, after_layer)
    return factors


def _teachers_states(
    model: FrozenModel, places: Mapping[str, Place], rows: Sequence[tuple[Encoded, Example]]
) -> dict[str, Tensor]:
    """The residual stream after each layer, at the answers. A context that rows share is read once for them."""
    groups = (group for _, group in groupby(rows, key=lambda pair: pair[1].earlier))
    parts = [walk(model, [row for row, _ in group]).at_answers(places)[0] for group in groups]
    return {name: torch.cat([part[name] for part in parts]) for name in places}


def _head_of(batch: Walk, places: Mapping[str, Place]) -> tuple[LinearHead, dict[str, Tensor]]:
    states, normed = batch.at_answers(places)
    return LinearHead(batch.model, normed.float(), states[list(places)[-1]].float(), batch.targets), states


def _from_errors(places: Mapping[str, Place], batch: Walk) -> Factors:
    """Boosting, with a layer for each round. A change of the residual stream is taken to reach the head as it is."""
    head, before = _head_of(batch, places)

    def choose(name: str, states: Tensor, fit: Fit) -> Fitted:
        logits = head.logits + head.effect(states - before[name])
        fitted = fit(head.remedy(logits).to(states.device))
        effect = head.effect(fitted.change)
        step = min(_STEPS, key=lambda step: float(head.losses(logits + step * effect).sum()))
        return fitted._replace(up=fitted.up * step * _ERROR_STEP)

    return _follow(batch, places, choose)


def telling_tokens(better: Sequence[Ids], worse: Sequence[Ids]) -> dict[int, float]:
    """Those that stand far more often in one side of the pairs than in the other, with weights from -1 to 1."""
    ours, theirs = (
        Counter(token for one, other in zip(*sides, strict=True) for token in set(one) - set(other))
        for sides in ((better, worse), (worse, better))
    )
    lead = {token: (ours[token] - theirs[token]) / count**0.5 for token, count in (ours + theirs).items()}
    most = max(map(abs, lead.values()), default=0.0)
    return {
        token: own / most for token, own in lead.items() if own**2 >= max(_LEAST_EVIDENCE, _SHARE_OF_THE_MOST * most**2)
    }


def _from_contrast(
    model: FrozenModel, places: Mapping[str, Place], better: list[Encoded], worse: list[Encoded]
) -> Factors:
    """Sampled answers are mostly chance, so nothing else of them is imitated. A word is urged only until it is said."""
    weights = telling_tokens(*([row.answers[0] for row in side] for side in (better, worse)))
    if not weights:
        return {}
    rows = _fitting(model, [row for pair in zip(better, worse, strict=True) for row in pair])
    urged = {token for token, weight in weights.items() if weight > 0}
    is_due = [not urged.intersection(row.answers[0][:n]) for row in rows for n in range(len(row.answers[0]))]
    batch = walk(model, rows)
    head, _ = _head_of(batch, places)
    up, down = (
        head.moving({token: _CONTRAST_NATS * w for token, w in weights.items() if sign * w > 0}) for sign in (1, -1)
    )
    change = up * id_tensor(is_due, up.device)[:, None] + down
    return _follow(batch, places, lambda name, states, fit: fit(change.to(states.device)))


def _random(places: Mapping[str, Place], batch: Walk, seed: int) -> Factors:
    factors: Factors = {}
    generator, answering = torch.Generator().manual_seed(seed), batch.offsets >= 0
    sizes: dict[str, Tensor] = {}

    def note_size(name: str, _: Tensor, output: Tensor) -> None:
        sizes[name] = output.flatten(0, -2).float().norm(dim=1).median()

    def draw(name: str, x: Tensor, states: Tensor) -> None:
        read = x[answering.to(x.device)].float()
        down = torch.randn(RANDOM_RANK, read.shape[1], generator=generator).to(read.device)
        up = torch.randn(states.shape[1], RANDOM_RANK, generator=generator).to(read.device)
        factors[name] = down, up * _RANDOM_SHARE * sizes[name] / (read @ down.T @ up.T).norm(dim=1).median()

    with hooked(places, note_size):
        batch.run(places, draw)
    return factors
