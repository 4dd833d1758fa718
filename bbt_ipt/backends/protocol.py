"""What a backend offers, for K candidates, N examples and C answers."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.records import Inputs, ModelInfo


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

    def traffic(self) -> dict[str, int]:
        """Running totals of the network fields of `Cost`."""
        return {}

    def close(self) -> None:  # noqa: B027  (most have nothing to close)
        pass
