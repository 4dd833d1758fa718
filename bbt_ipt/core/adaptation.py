"""What is tuned, K candidates at a time. Subspaces, backends, the wire and saved runs all pass these around."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.core import files


@dataclass(frozen=True, eq=False)
class Adaptation:
    values: Tensor
    """[K, ...]: the numbers in which the candidates differ. Gradients flow through them."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, number: int) -> Self:
        """That candidate alone, as a batch of one."""
        return self.with_values(self.values[number][None])

    def with_values(self, values: Tensor) -> Self:
        return replace(self, values=values)

    def split(self, parts: int) -> list[Self]:
        return [self.with_values(values) for values in self.values.tensor_split(parts)]

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        return self.with_values(self.values.to(device, dtype))

    @property
    def prompt_length(self) -> int:
        """The positions that it takes up in front of the text."""
        return 0

    @property
    def is_empty(self) -> bool:
        return not self.values.numel()

    def arrays(self) -> files.Arrays:
        """All of it, as `from_arrays` reads it."""
        raise NotImplementedError

    def digest(self) -> str:
        return files.digest([files.digest_arrays(self.arrays()), list(self.values.shape)])


@dataclass(frozen=True, eq=False)
class Prompts(Adaptation):
    """Soft prompts, [K, L, hidden]."""

    @classmethod
    def none(cls, hidden_size: int) -> "Prompts":
        """The model as it is."""
        return cls(torch.zeros(1, 0, hidden_size))

    @property
    def prompt_length(self) -> int:
        return self.values.shape[1]

    def arrays(self) -> files.Arrays:
        return {"prompts": self.values.detach().cpu().numpy()}


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Adaptation:
    return Prompts(torch.tensor(arrays["prompts"]))
