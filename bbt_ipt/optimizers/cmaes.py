"""CMA-ES, by pycma, cut off from the global generator, the clock and the disk.

pycma catches every exception in places, so Ctrl-C waits until it has returned.
"""

from typing import Any

import numpy as np

from bbt_ipt.core.interrupts import undisturbed
from bbt_ipt.core.quiet import quietly
from bbt_ipt.optimizers.protocol import SAMPLING_STEP, Population, Problem

with quietly(), undisturbed():
    import cma

_CONVERGED = 1e-5


class CmaEs:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._generator = np.random.default_rng(problem.seed)
        self._strategy = self._begin(problem.start)
        self._latest_loss = np.inf
        # What a run converged to stays the answer until a restart does better.
        self._converged = problem.start
        self._converged_loss = np.inf

    def _begin(self, start: np.ndarray) -> Any:
        options = {
            "seed": np.nan,  # 0 would mean the clock, and any other number reseeds numpy globally
            "randn": lambda *shape: self._generator.standard_normal(shape),
            "popsize": self._problem.population_size,
            "verbose": -9,
            "signals_filename": "",
        }
        with quietly(), undisturbed():
            return cma.CMAEvolutionStrategy(start, self._problem.step_size or SAMPLING_STEP, options)

    def ask(self) -> np.ndarray:
        if self._strategy.stds.max() < _CONVERGED:
            self._converged, self._converged_loss = self.recommend(), min(self._converged_loss, self._latest_loss)
            self._strategy = self._begin(self._converged)
        with undisturbed():
            self._asked = self._strategy.ask()
        return np.array(self._asked)

    def tell(self, population: Population) -> None:
        self._latest_loss = population.losses.min()
        with quietly(), undisturbed():
            self._strategy.tell(self._asked, population.losses.tolist())

    def recommend(self) -> np.ndarray:
        return self._converged if self._converged_loss < self._latest_loss else np.array(self._strategy.mean)
