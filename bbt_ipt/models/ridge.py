"""Ridge regression of low rank."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

RANK = 16
_STRENGTH = 0.5
_STILL_WEIGHT, _FEWEST_STILL = 0.5, 384
_SKETCH = 4 * RANK


class Fitted(NamedTuple):
    down: Tensor
    up: Tensor
    change: Tensor
    """What the two make of the inputs."""


def low_rank_ridge(x: Tensor, still: Tensor, change: Tensor) -> Fitted:
    """Maps `x` to about `change`, and `still` to nearly nothing."""
    scale = (x.square().mean(0) + 0.1 * x.square().mean() + 1e-12).rsqrt()  # or a few large inputs would decide
    every = max(1, len(still) // _FEWEST_STILL)
    x, still = x * scale, still[::every] * scale
    size = x.square().sum(1).mean()
    # The first token's activations can be a thousand times the others'.
    still = still * (10 * size.sqrt() / still.norm(dim=1, keepdim=True)).clamp(max=1)
    both, span = torch.cat([x, _STILL_WEIGHT * every**0.5 * still]), _main_directions(change)
    is_dual, wanted = len(both) < both.shape[1], F.linear(change, span.T)
    gram = _gram(both if is_dual else both.T)
    gram.diagonal().add_(_STRENGTH * size + 1e-9)
    right = F.pad(wanted, (0, 0, 0, len(still))) if is_dual else x.T @ wanted
    solved = torch.cholesky_solve(right, torch.linalg.cholesky_ex(gram).L)
    weights = both.T @ solved if is_dual else solved
    fitted = x @ weights
    kept = torch.linalg.eigh(_gram(fitted.T).nan_to_num()).eigenvectors[:, -RANK:]
    return Fitted((weights @ kept).T * scale, span @ kept, F.linear(fitted @ kept, span @ kept))


def _gram(x: Tensor) -> Tensor:
    return F.linear(x := x.contiguous(), x)


def _main_directions(change: Tensor) -> Tensor:
    """[width, a few], by subspace iteration. Solving for these alone is several times quicker."""
    spread = _gram(change.T).nan_to_num()
    span = torch.randn(len(spread), min(_SKETCH, len(spread)), generator=torch.Generator().manual_seed(0)).to(spread)
    for _ in range(3):
        span = torch.linalg.qr(F.linear(spread, span.T)).Q
    return span
