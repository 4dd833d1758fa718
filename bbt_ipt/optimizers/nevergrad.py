"""Nevergrad's optimizers, a population at a time. Only those that batch and replay exactly are offered.

Some run pycma, which catches every exception in places. So Ctrl-C waits until they have returned.
"""

import numpy as np

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.interrupts import undisturbed
from bbt_ipt.core.quiet import quietly
from bbt_ipt.optimizers.protocol import SAMPLING_STEP, Population, Problem

with quietly(), undisturbed():
    import nevergrad as ng


class Nevergrad:
    def __init__(self, problem: Problem) -> None:
        name = problem.optimizer.removeprefix("ng:")
        if problem.dim == 1 and name.endswith("CMA"):
            raise BbtIptError(f"ng:{name} needs at least two dimensions. Use --optimizer cma.")
        step = problem.step_size or SAMPLING_STEP
        space = ng.p.Array(init=problem.start)
        # A (1+1) strategy learns only between populations, so it gets small ones.
        self._size = problem.population or (2 if name == "OnePlusOne" else problem.population_size)
        with quietly(), undisturbed():
            space.set_mutation(sigma=step)
            space.random_state = np.random.RandomState(problem.seed)
            self._optimizer = ng.optimizers.registry[name](space, budget=problem.budget, num_workers=self._size)

    def ask(self) -> np.ndarray:
        with quietly(), undisturbed():
            self._asked = [self._optimizer.ask() for _ in range(self._size)]
        return np.array([candidate.value for candidate in self._asked])

    def tell(self, population: Population) -> None:
        with quietly(), undisturbed():
            for candidate, loss in zip(self._asked, population.losses, strict=True):
                self._optimizer.tell(candidate, float(loss))

    def recommend(self) -> np.ndarray:
        with quietly(), undisturbed():
            return np.array(self._optimizer.provide_recommendation().value)
