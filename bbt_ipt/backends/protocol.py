"""What a backend offers, for K candidates, N examples and C answers. Its row says which of these calls it has."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from bbt_ipt.backends.placement import Placement
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.measuring import Measurement
from bbt_ipt.core.records import Decoding, Generated, Inputs, ModelInfo, Spelling
from bbt_ipt.models.encoding import TextEncoder
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.subspaces.subspace import Subspace


class Reading(NamedTuple):
    """One pass over N rows."""

    scores: np.ndarray
    """[N, C]: the answers' log-probabilities, by their name on the wire."""
    states: np.ndarray
    """[N, hidden]"""


class Expected(NamedTuple):
    """What a server that can't describe its model is to hold."""

    model: ModelInfo
    subspace: Subspace | None = None
    run: str | None = None
    """The checksum of the run that is to answer."""
    is_tuned: bool = False


class Host(Protocol):
    """What a backend's `connect` is handed."""

    placement: Placement
    expected: Expected | None

    def text_encoder(self, default: str | None = None) -> TextEncoder: ...

    def local(self, default: str | None = None) -> FrozenModel: ...

    def cluster(self) -> Any: ...


class Backend:
    """Where forward passes run. Numbers come back as numpy, so no gradient can pass."""

    info: ModelInfo
    device = torch.device("cpu")
    """Where candidates are best decoded."""

    def log_probs(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        """[K, N, C], as `FrozenModel.log_probs` defines it."""
        raise NotImplementedError

    def generate(self, candidates: Adaptation, inputs: Inputs, decoding: Decoding) -> list[list[Generated]]:
        """[K][N]"""
        raise NotImplementedError

    def states(self, candidate: Adaptation, inputs: Inputs) -> Reading:
        raise NotImplementedError

    def survey(self, inputs: Inputs, layers: int | None) -> Arrays:
        """Where adapters can go in the top layers, as `survey.survey` describes it."""
        raise NotImplementedError

    def token_losses(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        """[K, the tokens of all the rows' references]: the cross-entropy at each."""
        raise NotImplementedError

    def measure(self, candidate: Adaptation, inputs: Inputs, wanted: Measurement) -> Arrays:
        """Directions for a LoRA subspace, as `directions.measure` describes them."""
        raise NotImplementedError

    def spell(self, texts: Sequence[str]) -> Spelling:
        """Without a tokenizer, only an upper bound is known."""
        return Spelling([len(text.encode()) + 1 for text in texts], [True] * len(texts), [True] * len(texts))

    def forget(self) -> None:
        """The rows so far won't be asked about again."""

    def traffic(self) -> dict[str, int]:
        """Running totals of the network fields of `Cost`."""
        return {}

    def close(self) -> None:
        pass
