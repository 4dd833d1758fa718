"""Counts what a run costs."""

import time
from dataclasses import dataclass, field

from bbt_ipt.core.records import Cost


@dataclass
class Meter:
    """A run's cost so far. A resumed run credits it with the time that was spent before."""

    cost: Cost = field(default_factory=Cost)
    _started: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def credit(self, seconds: float) -> None:
        self._started -= seconds

    def spent(self) -> dict[str, float]:
        counts = ("evaluations", "forward_examples", "backward_examples")
        return {name: getattr(self.cost, name) for name in counts} | {"seconds": round(self.seconds, 2)}
