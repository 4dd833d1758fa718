"""Forward passes in this process."""

import numpy as np
import torch

from bbt_ipt.models.prompted import PromptedModel
from bbt_ipt.records import Inputs


class LocalBackend:
    def __init__(self, model: PromptedModel) -> None:
        self._model = model
        self.info = model.info
        self.device = model.device

    @torch.inference_mode()
    def score(self, prompts: torch.Tensor, inputs: Inputs) -> np.ndarray:
        return self._model.score(prompts, inputs).cpu().numpy()

    def generate(self, prompt: torch.Tensor, inputs: Inputs, max_new_tokens: int) -> list[str]:
        return self._model.generate(prompt, inputs, max_new_tokens)

    def traffic(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        pass
