"""One run's model, in whichever form its method asks for."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.protocol import Backend, Expected
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import ModelInfo, SentenceModel, SentenceRecipe

if TYPE_CHECKING:
    from bbt_ipt.models.frozen import FrozenModel
    from bbt_ipt.models.sentences import SentenceEncoder


@dataclass(frozen=True)
class ModelSource:
    """Each form is loaded when it is first asked for, and checked against what the run was tuned for."""

    compute: Compute
    tuned_for: ModelInfo
    connected: Backend | None = None
    """The backend of a run that is still under way, with its journal."""
    sentences: SentenceModel | None = None
    """The encoder that the run's head reads, if it has one."""

    rewards: Any = None
    """For a method that calls them as it predicts."""
    expected: Expected | None = None

    @cached_property
    def backend(self) -> Backend:
        backend = self.connected or self.compute.forward_only(self.tuned_for.name, self.expected)
        self._check(backend.info)
        return backend

    @cached_property
    def model(self) -> "FrozenModel":
        model = self.compute.local(self.tuned_for.name)
        self._check(model.info)
        return model

    @cached_property
    def encoder(self) -> "SentenceEncoder":
        used = self.sentences or SentenceModel(self.tuned_for, SentenceRecipe())
        encoder = self.compute.sentence_encoder(used.info.name)
        if not encoder.info.same_weights(used.info):
            raise BbtIptError(
                f"The weights of {used.info.name} have changed since this run. Restore them, or tune again."
            )
        return encoder.following(used.recipe)

    def _check(self, info: ModelInfo) -> None:
        if not info.same_weights(self.tuned_for):
            raise BbtIptError(
                f"This run was tuned for {self.tuned_for.name}, and the weights of {info.name} are "
                "not those. Name the right model with --model."
            )
