"""Keeps the last few answers for single candidates, so that parts of a run that ask the same share one pass."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache

from bbt_ipt.backends.protocol import Backend, Reading
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.measuring import Measurement
from bbt_ipt.core.records import Decoding, Generated, Inputs, Spelling

_KEPT = 32


class Recent(Backend):
    def __init__(self, inner: Backend) -> None:
        self._inner = inner
        self.info = inner.info
        self.device = inner.device
        self._replies: LRUCache[tuple, Any] = LRUCache(_KEPT)

    def log_probs(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        return self._reply(self._inner.log_probs, candidates, inputs)

    def generate(self, candidates: Adaptation, inputs: Inputs, decoding: Decoding) -> list[list[Generated]]:
        return self._reply(self._inner.generate, candidates, inputs, decoding)

    def states(self, candidate: Adaptation, inputs: Inputs) -> Reading:
        reading = self._inner.states(candidate, inputs)
        self._replies[candidate.digest(), inputs] = reading.scores[None]
        return reading

    def _reply(self, ask: Callable[..., Any], candidates: Adaptation, *question: object) -> Any:
        if len(candidates) > 1:
            return ask(candidates, *question)
        key = (candidates.digest(), *question)
        if key not in self._replies:
            self._replies[key] = ask(candidates, *question)
        return self._replies[key]

    def survey(self, inputs: Inputs, layers: int | None) -> Arrays:
        return self._inner.survey(inputs, layers)

    def token_losses(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        return self._inner.token_losses(candidates, inputs)

    def measure(self, candidate: Adaptation, inputs: Inputs, wanted: Measurement) -> Arrays:
        return self._inner.measure(candidate, inputs, wanted)

    def spell(self, texts: Sequence[str]) -> Spelling:
        return self._inner.spell(texts)

    def traffic(self) -> dict[str, int]:
        return self._inner.traffic()
