"""Keeps the last few answers for single candidates, so that parts of a run that ask the same share one pass."""

from collections.abc import Sequence

import numpy as np
from cachetools import LRUCache

from bbt_ipt.backends.protocol import Backend, Reading
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.records import Inputs, Spelling

_KEPT = 32


class Recent(Backend):
    def __init__(self, inner: Backend) -> None:
        self._inner, self.info, self.device = inner, inner.info, inner.device
        self._scores: LRUCache[tuple[str, Inputs], np.ndarray] = LRUCache(_KEPT)

    def score(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        if len(candidates) > 1:
            return self._inner.score(candidates, inputs)
        if (key := (candidates.digest(), inputs)) not in self._scores:
            self._scores[key] = self._inner.score(candidates, inputs)
        return self._scores[key]

    def states(self, candidate: Adaptation, inputs: Inputs) -> Reading:
        reading = self._inner.states(candidate, inputs)
        self._scores[candidate.digest(), inputs] = reading.scores[None]
        return reading

    def generate(self, candidate: Adaptation, inputs: Inputs, max_new_tokens: int) -> list[str]:
        return self._inner.generate(candidate, inputs, max_new_tokens)

    def survey(self, inputs: Inputs, layers: int | None) -> Arrays:
        return self._inner.survey(inputs, layers)

    def spell(self, texts: Sequence[str]) -> Spelling:
        return self._inner.spell(texts)

    def traffic(self) -> dict[str, int]:
        return self._inner.traffic()
