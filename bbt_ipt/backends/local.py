"""Forward passes in this process."""

from collections.abc import Sequence

import numpy as np
import torch

from bbt_ipt.backends.protocol import Backend, Host, Reading
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.records import Decoding, Generated, Inputs, Spelling
from bbt_ipt.models.directions import measure
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.survey import survey


def connect(host: Host, name: str) -> Backend:
    return LocalBackend(host.local(name))


class LocalBackend(Backend):
    def __init__(self, model: FrozenModel) -> None:
        self._model = model
        self.info = model.info
        self.device = model.device

    @torch.inference_mode()
    def log_probs(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        return self._model.log_probs(candidates, inputs).cpu().numpy()

    def generate(self, candidates: Adaptation, inputs: Inputs, decoding: Decoding) -> list[list[Generated]]:
        return self._model.generate(candidates, inputs, decoding)

    @torch.inference_mode()
    def states(self, candidate: Adaptation, inputs: Inputs) -> Reading:
        return Reading(*(own[0].float().cpu().numpy() for own in self._model.read(candidate, inputs)))

    def survey(self, inputs: Inputs, layers: int | None) -> Arrays:
        return survey(self._model, inputs, layers)

    def measure(self, candidate: Adaptation, inputs: Inputs, what: str, seed: int) -> Arrays:
        return measure(self._model, candidate, inputs, what, seed)

    def spell(self, texts: Sequence[str]) -> Spelling:
        return self._model.encoder.spell(texts)

    def forget(self) -> None:
        self._model.forget()
