"""A user's own ask/tell optimizer, held to the protocol."""

import inspect
from typing import Any

import numpy as np

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.optimizers.protocol import Population, Problem


class Custom:
    """`given` is an optimizer, or a class or function that makes one from the start point."""

    def __init__(self, given: Any, problem: Problem) -> None:
        makes_one = inspect.isclass(given) or (callable(given) and not hasattr(given, "ask"))
        self._inner = given(problem.start.copy()) if makes_one else given
        if not (hasattr(self._inner, "ask") and hasattr(self._inner, "tell")):
            raise BbtIptError("An optimizer needs the methods ask() and tell(points, losses).")
        self._wants_scores = "scores" in inspect.signature(self._inner.tell).parameters
        self._best = problem.start
        self._best_loss = np.inf

    def ask(self) -> np.ndarray:
        self._asked = self._inner.ask()
        return self._checked(self._asked, "ask")

    def tell(self, population: Population) -> None:
        points, losses, scores, _ = population
        if losses.min() < self._best_loss:
            self._best = points[losses.argmin()]
            self._best_loss = losses.min()
        self._inner.tell(self._asked, losses, **({"scores": scores} if self._wants_scores else {}))

    def recommend(self) -> np.ndarray:
        point = self._inner.recommend() if hasattr(self._inner, "recommend") else None
        return self._best if point is None else self._checked([point], "recommend")[0]

    def _checked(self, points: Any, method: str) -> np.ndarray:
        array = np.array(points, dtype=float)
        if array.ndim != 2 or not len(array) or array.shape[1] != len(self._best) or not np.isfinite(array).all():
            raise BbtIptError(
                f"The optimizer's {method}() gave the shape {array.shape}, or numbers that are not finite. "
                f"Each point needs {len(self._best)} finite numbers."
            )
        return array
