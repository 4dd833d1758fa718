"""Subspaces of soft prompts."""

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import ModelInfo
from bbt_ipt.subspaces.subspace import RANDOM, Subspace

_RANDOM_SPREAD = 0.5
_MOST_RANDOM_WEIGHTS = 500_000_000


def decode(weights: dict[str, Tensor], z: Tensor) -> Tensor:
    """z [K, d] -> prompts [K, L, hidden]: linear, tanh, linear; or one linear map if random."""
    if "hidden_weight" in weights:
        z = torch.tanh(z @ weights["hidden_weight"] + weights["hidden_bias"])
    origin = weights["origin"]
    return origin + (z @ weights["output_weight"]).view(len(z), *origin.shape)


class PromptSubspace(Subspace):
    kind = "prompt"

    @property
    def dim(self) -> int:
        return len(self.weights.get("hidden_weight", self.weights["output_weight"]))

    @property
    def prompt_length(self) -> int:
        return len(self.weights["origin"])

    def _decode(self, z: Tensor) -> Prompts:
        return Prompts(decode(self.weights, z))

    def encode(self, prompt: Tensor) -> np.ndarray:
        flat = prompt.to(self.weights["origin"]).flatten()
        return (flat @ self.weights["encoder_weight"] + self.weights["encoder_bias"]).cpu().numpy()

    @classmethod
    def random(cls, info: ModelInfo, *, dim: int, prompt_length: int, seed: int) -> "PromptSubspace":
        """BBT's projection. It needs only the embeddings' scale, so a server can keep its weights."""
        if dim * prompt_length * info.hidden_size > _MOST_RANDOM_WEIGHTS:
            raise BbtIptError("That random projection would take over 2 GB. Lower --dim or --prompt-length.")
        generator = np.random.default_rng([seed, dim, prompt_length])
        shape = (prompt_length, info.hidden_size)
        origin = generator.standard_normal(shape, dtype=np.float32) * info.embedding_scale
        projection = generator.standard_normal((dim, origin.size), dtype=np.float32)
        projection *= _RANDOM_SPREAD * info.embedding_scale / dim**0.5
        weights = {"origin": torch.from_numpy(origin), "output_weight": torch.from_numpy(projection)}
        return cls(RANDOM, info, weights, seed=seed)
