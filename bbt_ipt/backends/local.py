"""Forward passes in this process."""

from collections.abc import Sequence

import numpy as np
import torch

from bbt_ipt.backends.protocol import Backend, Host, Reading
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.measuring import Measurement
from bbt_ipt.core.records import Decoding, Generated, Inputs, Spelling
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.measuring.directions import measure
from bbt_ipt.models.survey import survey


def connect(host: Host, name: str) -> Backend:
    return LocalBackend(host.local(name))


class LocalBackend(Backend):
    def __init__(self, model: FrozenModel) -> None:
        self.model = model
        self.info = model.info
        self.device = model.device

    @torch.inference_mode()
    def log_probs(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        return self.model.log_probs(candidates, inputs).cpu().numpy()

    def generate(self, candidates: Adaptation, inputs: Inputs, decoding: Decoding) -> list[list[Generated]]:
        return self.model.generate(candidates, inputs, decoding)

    @torch.inference_mode()
    def states(self, candidate: Adaptation, inputs: Inputs) -> Reading:
        return Reading(*(field[0].float().cpu().numpy() for field in self.model.read(candidate, inputs)))

    def survey(self, inputs: Inputs, layers: int | None) -> Arrays:
        return survey(self.model, inputs, layers)

    def token_losses(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        with torch.inference_mode():
            return self.model.cross_entropies(candidates, inputs).cpu().numpy()

    def measure(self, candidate: Adaptation, inputs: Inputs, wanted: Measurement) -> Arrays:
        return measure(self.model, candidate, inputs, wanted)

    def spell(self, texts: Sequence[str]) -> Spelling:
        return self.model.encoder.spell(texts)

    def forget(self) -> None:
        self.model.forget()
