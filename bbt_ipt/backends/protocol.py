"""What a backend offers, for K candidates, N examples and C answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import NotOffered
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.records import Inputs, ModelInfo, Spelling


class Reading(NamedTuple):
    """One pass over N rows."""

    scores: np.ndarray
    """[N, C]"""
    states: np.ndarray
    """[N, hidden]"""


class Backend(ABC):
    """Where forward passes run. Scores come back as numpy, so no gradient can pass."""

    info: ModelInfo
    device = torch.device("cpu")
    """Where candidates are best decoded."""

    @abstractmethod
    def score(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        """[K, N, C], as `FrozenModel.score` defines it."""

    @abstractmethod
    def generate(self, candidate: Adaptation, inputs: Inputs, max_new_tokens: int) -> list[str]: ...

    def states(self, candidate: Adaptation, inputs: Inputs) -> Reading:
        raise NotOffered("This backend gives no hidden states. Use one that does.")

    def survey(self, inputs: Inputs, layers: int | None) -> Arrays:
        """Where adapters can go in the top layers, as `survey.survey` describes it."""
        raise NotOffered("This backend runs no adapters. Use one that does, or --tune prompt.")

    def spell(self, texts: Sequence[str]) -> Spelling:
        """Without a tokenizer, only an upper bound is known."""
        return Spelling([len(text.encode()) + 1 for text in texts], [True] * len(texts))

    def forget(self) -> None:  # noqa: B027
        """The rows so far won't be asked about again."""

    def traffic(self) -> dict[str, int]:
        """Running totals of the network fields of `Cost`."""
        return {}

    def close(self) -> None:  # noqa: B027  (most have nothing to close)
        pass
