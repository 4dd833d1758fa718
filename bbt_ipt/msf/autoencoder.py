"""MSF's auto-encoder. Prompts are held in units of the model's embedding scale."""

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.subspaces.prompt import decode

_HIDDEN_GAIN = 0.5  # keeps tanh nearly linear at the start
_RIDGE = 1e-2
_RIDGE_FOR_NOISE = 4.0
_SPARE_DIRECTIONS = 0.1


class AutoEncoder:
    """It starts as the principal components of the prompts, so few steps go into learning to copy."""

    def __init__(self, prompts: Tensor, dim: int, hidden: int, seed: int) -> None:
        self.prompts = prompts
        flat = prompts.flatten(1).cpu().double().numpy()
        mean = flat.mean(0)
        size = flat.shape[1]
        generator = np.random.default_rng(seed)
        left, singular, right = np.linalg.svd(flat - mean, full_matrices=False)
        kept = max(1, min(dim, int((singular > 1e-6 * singular[0]).sum())))
        # A rotation gives every coordinate some spread, also when there are fewer tasks than dimensions.
        rotation = np.linalg.qr(generator.standard_normal((dim, dim)))[0][:kept]
        encoder = (right[:kept].T / (singular[:kept] + 1e-8)) @ rotation * len(flat) ** 0.5
        codes = left[:, :kept] @ rotation
        # Orthogonal, so that every coordinate learns at the same pace.
        square = np.linalg.qr(generator.standard_normal((max(dim, hidden),) * 2))[0]
        hidden_weight = square[:dim, :hidden] * _HIDDEN_GAIN * (len(square) / dim) ** 0.5
        features = np.tanh(codes / (codes.std(0) + 1e-8) @ hidden_weight)
        output = generator.standard_normal((hidden, size)) * _SPARE_DIRECTIONS / hidden**0.5
        # What the codes leave out is noise to the decoder, and fitting it would make the space approximate.
        left_out = np.square(singular[kept:]).sum() / (np.square(singular).sum() + 1e-12)
        gram = features @ features.T + (_RIDGE + _RIDGE_FOR_NOISE * left_out) * np.eye(len(flat))
        output += features.T @ np.linalg.solve(gram, flat - mean - features @ output)
        initial = {
            "encoder_weight": encoder,
            "hidden_weight": hidden_weight,
            "hidden_bias": np.zeros(hidden),
            "output_weight": output,
            "origin": mean.reshape(prompts.shape[1:]),
        }
        self.weights = {
            name: torch.tensor(value, dtype=torch.float32, device=prompts.device, requires_grad=True)
            for name, value in initial.items()
        }
        # Adam moves every weight by about its rate, so a layer's rate shrinks with its number of inputs.
        self.rate_factors = {
            "encoder_weight": 0.5 / size,
            "hidden_weight": 0.5 / dim,
            "hidden_bias": 0.1,
            "output_weight": 2.0 / hidden,
            "origin": 0.5,
        }

    def _encoder(self) -> tuple[Tensor, Tensor]:
        """The linear layer, with the standardization of the training tasks' codes folded in."""
        raw = self.prompts.flatten(1) @ self.weights["encoder_weight"]
        spread = (raw.var(0, correction=0) + 1e-8).sqrt()
        return self.weights["encoder_weight"] / spread, -raw.mean(0) / spread

    def codes(self) -> Tensor:
        weight, bias = self._encoder()
        return self.prompts.flatten(1) @ weight + bias

    def decode(self, z: Tensor) -> Tensor:
        return decode(self.weights, z)

    @torch.no_grad()
    def export(self, scale: float) -> dict[str, Tensor]:
        """The weights for prompts in the model's own units."""
        weight, bias = self._encoder()
        scaled = {name: self.weights[name] * scale for name in ("output_weight", "origin")}
        return self.weights | scaled | {"encoder_weight": weight / scale, "encoder_bias": bias}
