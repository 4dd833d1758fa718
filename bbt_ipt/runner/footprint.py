"""How much memory a run would take here, besides mapped files, and the refusal of one that can't fit."""

from typing import NamedTuple

from bbt_ipt.backends import LOCAL
from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.memory import most_bytes, own_bytes
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.mapped import as_stored
from bbt_ipt.runner.plan import Plan

_FLOAT = 4
_LIBRARIES = 200e6
"""Those that are imported later, and what the allocator keeps."""
_WIDE_ACTIVATIONS = 6
"""So many tensors of a layer's widest size are alive at once."""
_KEPT_FOR_BACKPROP = 4
"""Of that size, in every layer."""
_SHARE_OF_THE_CACHE = 0.6
_NORMAL_EQUATIONS = 2.5
"""The Gram matrix, its factor, and the samples."""
_TOKENS_OF_A_ROW = 20
_CHARACTERS_PER_TOKEN = 3.5
_WRITTEN_TOKENS = 5000
"""Of the rows that a model writes for itself, to bake a prompt or to meet a reward."""
_MARGIN = 1.25
"""The estimate may be that much too high, so only what is beyond it is refused."""


class Footprint(NamedTuple):
    own: float
    mapped: float
    """Both in bytes."""


def footprint(plan: Plan, compute: Compute) -> Footprint | None:
    """None where the model is not in this process's own memory."""
    if plan.row.needs == "encoder" or compute.placement.scheme != LOCAL:
        return None
    model = compute.local(plan.default_model)
    if model.device.type != "cpu":
        return None
    mapped = sum(as_stored(weight).nbytes for weight in model.model.parameters())
    return Footprint(own_bytes() + _LIBRARIES + _working_bytes(plan, model), mapped)


def _working_bytes(plan: Plan, model: FrozenModel) -> float:
    places = model.adapters.places.values() if plan.kind or plan.row.tunes else ()
    width = max((place.inputs for place in places), default=4 * model.info.hidden_size)
    layer = model.budget.tokens * width * _FLOAT
    # The allocator keeps what generating has taken, so the other stages come on top of it.
    cache = _SHARE_OF_THE_CACHE * model.budget.cache_bytes if plan.task.kind == "generation" else 0.0
    needs = [0.0]
    if plan.measures:
        characters = sum(len(row.text) + len("".join(row.outputs[:1])) for row in plan.task.pool)
        tokens = characters / _CHARACTERS_PER_TOKEN + _TOKENS_OF_A_ROW * len(plan.task.pool)
        tokens += _WRITTEN_TOKENS if plan.task.prompt or plan.user_code.rewards else 0
        needs.append(_NORMAL_EQUATIONS * min(tokens, width) * width * _FLOAT + model.budget.cache_bytes / 3)
    if plan.row.backpropagates:
        depth = 1 + max((place.layer for place in places), default=0)
        needs.append(_KEPT_FOR_BACKPROP * depth * layer)
    if plan.row.trains_weights:  # a copy, its gradient, Adam's two moments, and the best copy so far
        needs[-1] += 5 * _FLOAT * sum(weight.numel() for weight in model.model.parameters())
    return _WIDE_ACTIVATIONS * layer + cache + max(needs)


def check_fits(plan: Plan, compute: Compute) -> None:
    needed = footprint(plan, compute)
    most = most_bytes()
    if needed is None or needed.own <= _MARGIN * most:
        return
    otherwise = (
        "`bbt-ipt ist` needs no backprop, and far less" if plan.row.backpropagates else "A narrower --model needs less"
    )
    raise BbtIptError(
        f"This run needs about {needed.own / 1e9:.1f} GB of memory, and {most / 1e9:.1f} GB can be had here. "
        f"{otherwise}; or run the model elsewhere, with --backend."
    )
