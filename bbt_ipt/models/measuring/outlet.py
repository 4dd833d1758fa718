"""How a change of a place's output shows in the residual stream after its layer.

In Llama it is simply added. Granite scales it, and in Gemma, OLMo 2 and GLM-4 a norm comes first.
A second pass with a nudge at the place tells which it is, so no architecture need be known by name.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_NUDGE = 0.2
"""Of the output's size: small enough to act linearly, and large enough to show in half precision."""
_PLAIN_ERROR = 1e-3


def sizes_of(output: Tensor) -> Tensor:
    """[tokens, 1]"""
    return output.reshape(-1, output.shape[-1]).float().square().mean(1, keepdim=True).sqrt().clamp(min=1e-12)


@dataclass(frozen=True)
class Outlet:
    gain: Tensor | None = None
    """For each coordinate. None if the change is simply added."""
    is_normed: bool = False
    """Whether the change is first divided by the size of the output."""

    @property
    def adds_plainly(self) -> bool:
        return self.gain is None

    @staticmethod
    def nudge(sizes: Tensor, width: int) -> Tensor:
        noise = torch.randn(len(sizes), width, generator=torch.Generator().manual_seed(0))
        return _NUDGE * sizes * noise.to(sizes.device)

    @classmethod
    def seen(cls, nudge: Tensor, moved: Tensor, sizes: Tensor) -> "Outlet":
        """The one that best explains how the stream moved. Every token counts alike."""
        weights = moved.norm(dim=1, keepdim=True).clamp(min=1e-12).reciprocal()

        def error(expected: Tensor) -> float:
            return float(((expected - moved) * weights).square().sum(1).median())

        if error(nudge) < _PLAIN_ERROR:
            return cls()
        outlets = []
        for is_normed in (False, True):
            given = (nudge / sizes if is_normed else nudge) * weights
            gain = (given * moved * weights).sum(0) / given.square().sum(0).clamp(min=1e-30)
            outlets.append(cls(gain, is_normed))
        return min(outlets, key=lambda outlet: error(outlet.effect(nudge, sizes)))

    def effect(self, change: Tensor, sizes: Tensor) -> Tensor:
        """On the stream, of this change of the output."""
        if self.gain is None:
            return change
        return (change / sizes if self.is_normed else change) * self.gain

    def cause(self, wanted: Tensor, sizes: Tensor) -> Tensor:
        """The change of the output that would move the stream so. Coordinates that hardly pass are not forced."""
        if self.gain is None:
            return wanted
        change = wanted * self.gain / (self.gain.square() + 0.05 * self.gain.square().median() + 1e-30)
        return change * sizes if self.is_normed else change
