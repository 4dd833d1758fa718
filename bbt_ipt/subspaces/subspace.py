"""What every subspace offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, Basis
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Framing, ModelInfo
from bbt_ipt.subspaces.record import SubspaceRecord, TrainingTask

RANDOM = "random"


@dataclass(frozen=True)
class Subspace(ABC):
    """In its coordinates, 0 is where a search starts and 1 is about the spread of good solutions."""

    name: str
    model: ModelInfo
    weights: dict[str, Tensor] = field(repr=False)
    record: SubspaceRecord | None = field(default=None, repr=False)
    """A random subspace has none."""
    unit: float = 1.0
    """What a search multiplies z by, where the kind of subspace lets it choose."""
    seed: int | None = None
    """Of a random subspace."""
    measured_dim: int = 0
    """How many of z's last numbers weigh directions that were measured from a task's rows."""
    kind: ClassVar[str]
    approximates_by_omission: ClassVar[bool] = False
    """Whether approximate scores leave out some of the work, and so are off by more than rounding."""

    @property
    @abstractmethod
    def dim(self) -> int: ...

    @property
    @abstractmethod
    def prompt_length(self) -> int: ...

    @abstractmethod
    def _decode(self, z: Tensor) -> Adaptation: ...

    def decode(self, z: Tensor | np.ndarray) -> Adaptation:
        """z is [K, d]."""
        device = next(iter(self.weights.values())).device
        decoded = self._decode(torch.as_tensor(z, dtype=torch.float32, device=device))
        if isinstance(z, Tensor):
            return decoded
        codes = files.digest_arrays({"z": z.astype(np.float32)})
        return replace(decoded, origin=files.digest([self._identity, self.unit, codes, z.shape]))

    @cached_property
    def _identity(self) -> str:
        return files.digest_arrays({name: weight.detach().cpu().numpy() for name, weight in self.weights.items()})

    @property
    def centre(self) -> Adaptation:
        return self.decode(np.zeros((1, self.dim)))

    @property
    def checksum(self) -> str:
        return self.record.checksum if self.record else self.name

    @property
    def tasks(self) -> list[TrainingTask]:
        return self.record.tasks if self.record else []

    @property
    def codes(self) -> np.ndarray:
        return np.array([task.code for task in self.tasks]).reshape(len(self.tasks), self.dim - self.measured_dim)

    def codes_like(self, framing: Framing) -> np.ndarray:
        """All codes: first those of tasks with labels in common, then of the same kind, best learned first."""
        words = {word.lower() for word in framing.words}

        def likeness(task: TrainingTask) -> tuple[float, bool, float]:
            known = {label.lower() for label in task.labels}
            gain = task.reconstructed_score - task.start_score
            return len(known & words) / max(1, len(known | words)), task.kind == framing.kind, gain

        return np.array([task.code for task in sorted(self.tasks, key=likeness, reverse=True)]).reshape(-1, self.dim)

    def with_unit(self, unit: float) -> Self:
        return replace(self, unit=unit)

    def to(self, device: torch.device) -> Self:
        return replace(self, weights={name: weight.to(device) for name, weight in self.weights.items()})

    def seen(self, name: str, framing: Framing) -> TrainingTask | None:
        """What MSF recorded of this task, if it trained on it."""
        key = (name, framing.kind, sorted(framing.labels))
        return next((task for task in self.tasks if (task.name, task.kind, sorted(task.labels)) == key), None)

    def check_model(self, info: ModelInfo) -> None:
        if not info.same_weights(self.model):
            raise BbtIptError(
                f"The subspace {self.name} was learned for {self.model.name}, and the weights of {info.name} "
                "are not those. Use --subspace random, or learn one with `bbt-ipt msf --model`."
            )


class LowRankSubspace(Subspace):
    """Its weights are a basis, and for each number of z what mixes that basis."""

    mixers: ClassVar[str]
    """Their name among the weights."""

    @property
    def dim(self) -> int:
        return len(self.weights[self.mixers])

    @property
    def prompt_length(self) -> int:
        return 0

    @cached_property
    def basis(self) -> Basis:
        return Basis(*(files.unnest(side, self.weights) for side in ("down/", "up/")))
