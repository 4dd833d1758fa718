"""Counts what a run costs. Nothing else adds to a run's counts."""

import time
from dataclasses import dataclass, field

from bbt_ipt.core.records import Cost


@dataclass
class Meter:
    """A run's cost so far. A resumed run credits it with the time that was spent before."""

    cost: Cost = field(default_factory=Cost)
    _started: float = field(default_factory=time.perf_counter)

    def charge(
        self, *, evaluations: int = 0, dev_evaluations: int = 0, forward: int = 0, backward: int = 0, answers: int = 0
    ) -> None:
        """`forward` and `backward` count rows, and `answers` those that were generated for a search."""
        self.cost.evaluations += evaluations
        self.cost.dev_evaluations += dev_evaluations
        self.cost.forward_examples += forward
        self.cost.backward_examples += backward
        self.cost.answers += answers

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def credit(self, seconds: float) -> None:
        self._started -= seconds

    def restore(self, cost: Cost, seconds: float) -> None:
        """Goes back to where a checkpoint was written."""
        self.cost = cost
        self.credit(seconds - self.seconds)

    def end_search(self) -> None:
        self.cost.search_seconds = round(self.seconds, 2)

    def end_run(self, peak_memory_mb: float, own_memory_mb: float) -> None:
        self.cost.seconds = round(self.seconds, 2)
        self.cost.peak_memory_mb = peak_memory_mb
        self.cost.own_memory_mb = own_memory_mb

    def spent(self) -> dict[str, float]:
        counts = ("evaluations", "forward_examples", "backward_examples")
        return {name: getattr(self.cost, name) for name in counts} | {"seconds": round(self.seconds, 2)}
