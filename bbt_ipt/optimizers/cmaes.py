"""CMA-ES, by pycma, cut off from the global generator, the clock and the disk."""

from typing import Any

import numpy as np

from bbt_ipt.optimizers.problem import Problem
from bbt_ipt.quiet import quietly

with quietly():
    import cma

STEP_SIZE = 1.0
_CONVERGED = 1e-5


class CmaEs:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._generator = np.random.default_rng(problem.seed)
        self._strategy = self._begin(problem.start)

    def _begin(self, start: np.ndarray) -> Any:
        options = {
            "seed": np.nan,  # 0 would mean the clock, and any other number reseeds numpy globally
            "randn": lambda *shape: self._generator.standard_normal(shape),
            "popsize": self._problem.generation_size,
            "verbose": -9,
            "signals_filename": "",
        }
        with quietly():
            return cma.CMAEvolutionStrategy(start, self._problem.step_size or STEP_SIZE, options)

    def ask(self) -> np.ndarray:
        if self._strategy.stds.max() < _CONVERGED:
            self._strategy = self._begin(self.recommend())
        self._asked = self._strategy.ask()
        return np.array(self._asked)

    def tell(self, points: np.ndarray, losses: np.ndarray, scores: np.ndarray) -> None:
        with quietly():
            self._strategy.tell(self._asked, losses.tolist())

    def recommend(self) -> np.ndarray:
        return np.array(self._strategy.mean)
