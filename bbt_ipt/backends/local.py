"""Forward passes in this process."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from bbt_ipt.backends.protocol import Backend, Reading
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.records import Inputs, Spelling
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.survey import survey

if TYPE_CHECKING:
    from bbt_ipt.backends.compute import Compute


def connect(compute: "Compute", name: str) -> Backend:
    return LocalBackend(compute.local(name))


class LocalBackend(Backend):
    def __init__(self, model: FrozenModel) -> None:
        self._model = model
        self.info = model.info
        self.device = model.device

    @torch.inference_mode()
    def score(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        return self._model.score(candidates, inputs).cpu().numpy()

    def generate(self, candidate: Adaptation, inputs: Inputs, max_new_tokens: int) -> list[str]:
        return self._model.generate(candidate, inputs, max_new_tokens)

    @torch.inference_mode()
    def states(self, candidate: Adaptation, inputs: Inputs) -> Reading:
        return Reading(*(own[0].float().cpu().numpy() for own in self._model.read(candidate, inputs)))

    def survey(self, inputs: Inputs, layers: int | None) -> Arrays:
        return survey(self._model, inputs, layers)

    def spell(self, texts: Sequence[str]) -> Spelling:
        return self._model.encoder.spell(texts)

    def forget(self) -> None:
        self._model.forget()
