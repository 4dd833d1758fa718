"""What an optimizer is told, and what it offers."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import NamedTuple, Protocol

import numpy as np

from bbt_ipt.optimizers import OPTIMIZERS

SAMPLING_STEP = 0.4
"""The first spread of each coordinate, for optimizers that sample. A point is then 0.4 sqrt(d) from the start."""

LossOfDetail = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class Problem:
    optimizer: str
    """The name that was asked for. One class may serve several."""
    start: np.ndarray
    budget: int
    seed: int
    prior_weight: float = 0.0
    """The objective is the loss plus this times half the squared length of z."""
    step_size: float | None = None
    population: int | None = None
    rows_rotate: bool = False
    """If so, losses from different populations are of different rows and can't be compared."""

    @property
    def dim(self) -> int:
        return len(self.start)

    @property
    def population_size(self) -> int:
        """CMA-ES's usual size (Hansen, arXiv 1604.00772), unless one is given."""
        return self.population or 4 + int(3 * np.log(self.dim))


class Population(NamedTuple):
    """The points that were asked for, evaluated."""

    points: np.ndarray
    losses: np.ndarray
    """[K], with the prior."""
    detail: np.ndarray
    """[K, N, C]: what lies behind the losses, such as each row's log-probabilities."""
    loss_of_detail: LossOfDetail
    """A smooth loss of one point's detail [N, C] on this population's rows, and its gradient."""


class Optimizer(Protocol):
    """A black-box search that minimizes. It may be dropped between an `ask` and its `tell`."""

    def ask(self) -> np.ndarray:
        """The next points to try, [K, d]."""

    def tell(self, population: Population) -> None: ...

    def recommend(self) -> np.ndarray:
        """The point it now believes best, [d]."""


def make_optimizer(problem: Problem) -> Optimizer:
    return resolve_name(OPTIMIZERS[problem.optimizer])(problem)


def prior(weight: float, z: np.ndarray) -> np.ndarray:
    return weight * np.square(z).sum(-1) / 2
