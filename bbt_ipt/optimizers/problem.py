"""What an optimizer is told before it starts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

SAMPLING_STEP = 0.4
"""The first spread of each coordinate, for optimizers that sample. A point is then 0.4 sqrt(d) from the start."""


@dataclass(frozen=True)
class Problem:
    start: np.ndarray
    budget: int
    seed: int
    loss_of_scores: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    """A smooth loss of the latest rows' scores [N, C], and its gradient."""
    prior_weight: float = 0.0
    """The objective is the loss plus this times half the squared length of z."""
    step_size: float | None = None
    population: int | None = None
    rows_rotate: bool = False
    """If so, scores from different generations are of different rows and can't be compared."""

    @property
    def dim(self) -> int:
        return len(self.start)

    @property
    def generation_size(self) -> int:
        """CMA-ES's usual size (Hansen, arXiv 1604.00772), unless one is given."""
        return self.population or 4 + int(3 * np.log(self.dim))


def prior(weight: float, z: np.ndarray) -> np.ndarray:
    return weight * np.square(z).sum(-1) / 2
