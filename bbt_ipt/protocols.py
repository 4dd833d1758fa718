"""The seams of the package, for K prompts, N examples and C candidate answers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    import torch

    from bbt_ipt.records import Inputs, ModelInfo


class Backend(Protocol):
    """Where forward passes run. Scores come back as numpy, so no gradient can pass."""

    info: ModelInfo
    device: torch.device

    def score(self, prompts: torch.Tensor, inputs: Inputs) -> np.ndarray:
        """[K, L, hidden] -> [K, N, C], as `PromptedModel.score` defines it."""

    def generate(self, prompt: torch.Tensor, inputs: Inputs, max_new_tokens: int) -> list[str]: ...

    def traffic(self) -> dict[str, int]:
        """Running totals of the network fields of `Cost`."""

    def close(self) -> None: ...


class Optimizer(Protocol):
    """A black-box search that minimizes. It may be dropped between an `ask` and its `tell`."""

    def ask(self) -> np.ndarray:
        """The next points to try, [K, d]."""

    def tell(self, points: np.ndarray, losses: np.ndarray, scores: np.ndarray) -> None:
        """The asked points, their losses [K] (prior included) and per-example scores [K, N, C]."""

    def recommend(self) -> np.ndarray:
        """The point it now believes best, [d]."""
