"""The output layer, with whatever the architecture does to its logits."""

from typing import Any

import torch
from torch import Tensor

from bbt_ipt.core.errors import BbtIptError


class OutputHead:
    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config(decoder=True)
        self.layer = model.get_output_embeddings()
        self.scale: float = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        """Of the states, before the layer reads them."""
        if getattr(config, "scale_decoder_outputs", False):
            self.scale = config.d_model**-0.5
        self.cap: float | None = getattr(config, "final_logit_softcapping", None)

    def scaled(self, states: Tensor) -> Tensor:
        return states if self.scale == 1 else states * self.scale

    def __call__(self, states: Tensor) -> Tensor:
        """Logits in float32."""
        weight = self.layer.weight
        return soft_capped(self.layer(self.scaled(states).to(weight.device, weight.dtype)).float(), self.cap)


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


def not_finite(dtype: torch.dtype) -> BbtIptError:
    advice = "Check its weights." if dtype == torch.float32 else "Give --dtype float32, or check its weights."
    return BbtIptError(f"The model's outputs are not finite in {str(dtype).removeprefix('torch.')}. {advice}")
