"""What is tuned, K candidates at a time. Subspaces, backends, the wire and saved runs all pass these around."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.core import files

Factors = dict[str, tuple[Tensor, Tensor]]
"""One LoRA. By the name of a linear layer: down [rank, inputs] and up [outputs, rank]."""


@dataclass(frozen=True, eq=False)
class Adaptation:
    values: Tensor
    """[K, ...]: the numbers in which the candidates differ. Gradients flow through them."""
    origin: str | None = field(default=None, kw_only=True)
    """Names the subspace and the codes that gave these, which is the same on any device; their bytes are not."""
    approximate: bool = field(default=False, kw_only=True)
    """The replies only steer a search, so a backend may trade precision for speed."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, number: int) -> Self:
        """That candidate alone, as a batch of one."""
        return self.with_values(self.values[number][None])

    def with_values(self, values: Tensor) -> Self:
        return replace(self, values=values, origin=None)

    def split(self, parts: int) -> list[Self]:
        return [self.with_values(values) for values in self.values.tensor_split(parts)]

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        return self.with_values(self.values.to(device, dtype))

    @property
    def prompt_length(self) -> int:
        """The positions that it takes up in front of the text."""
        return 0

    @property
    def changes_nothing(self) -> bool:
        return not self.values.numel()

    def untouched(self) -> Self:
        """One candidate of this kind that leaves the model as it is."""
        raise NotImplementedError

    def arrays(self) -> files.Arrays:
        """All of it, as `from_arrays` reads it."""
        raise NotImplementedError

    def digest(self) -> str:
        return (self.origin or self._digest_of_bytes()) + ("~" if self.approximate else "")

    def _digest_of_bytes(self) -> str:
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

    def untouched(self) -> Self:
        return self.with_values(self.values.new_zeros(1, 0, self.values.shape[2]))

    def arrays(self) -> files.Arrays:
        return {"prompts": self.values.detach().cpu().numpy()}


@dataclass(frozen=True, eq=False)
class Basis:
    """The directions that adapters read and write, by the name of the linear layer that they are added to."""

    down: Mapping[str, Tensor]
    """[reads, the layer's inputs]"""
    up: Mapping[str, Tensor]
    """[the layer's outputs, writes]"""

    @cached_property
    def places(self) -> list[str]:
        return sorted(self.down)

    @property
    def core_shape(self) -> tuple[int, int, int]:
        return len(self.places), self.up[self.places[0]].shape[1], len(self.down[self.places[0]])

    @cached_property
    def digest(self) -> str:
        return files.digest_arrays(self.arrays())

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> "Basis":
        if all(matrix.device == torch.device(device) and dtype in (None, matrix.dtype) for matrix in self.up.values()):
            return self
        return Basis(
            *({name: matrix.to(device, dtype) for name, matrix in side.items()} for side in (self.down, self.up))
        )

    def arrays(self) -> files.Arrays:
        sides = {"down/": self.down, "up/": self.up}
        return {side + name: matrix.detach().cpu().numpy() for side in sides for name, matrix in sides[side].items()}

    @staticmethod
    def fits(arrays: Mapping[str, np.ndarray], core_shape: tuple[int, ...]) -> bool:
        """Whether the arrays hold a whole basis for cores of that shape."""
        down = files.unnest("down/", arrays)
        up = files.unnest("up/", arrays)
        if not down or set(down) != set(up) or any(matrix.ndim != 2 for matrix in (*down.values(), *up.values())):
            return False
        return all((len(down), up[name].shape[1], len(down[name])) == core_shape for name in down) and all(core_shape)

    @classmethod
    def read(cls, arrays: Mapping[str, np.ndarray]) -> "Basis":
        sides = (files.unnest(side, arrays) for side in ("down/", "up/"))
        return cls(*({name: torch.tensor(matrix).float() for name, matrix in side.items()} for side in sides))


@dataclass(frozen=True, eq=False)
class Adapters(Adaptation):
    """Low-rank updates. The values are cores [K, places, writes, reads]; a weight gains up @ core @ down."""

    basis: Basis
    """Its places are the layers that they act in."""
    everywhere: bool = False
    """Whether they act on every position of a causal model, or only from the text's last token on."""

    @classmethod
    def zeros(cls, basis: Basis, count: int = 1) -> "Adapters":
        return cls(basis.up[basis.places[0]].new_zeros(count, *basis.core_shape), basis)

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        return replace(self, values=self.values.to(device, dtype), basis=self.basis.to(device, dtype))

    @property
    def changes_nothing(self) -> bool:
        return not self.values.any()

    def untouched(self) -> Self:
        return replace(self.with_values(self.values.new_zeros(1, *self.values.shape[1:])), everywhere=False)

    def mix(self, read: Tensor, values: Tensor) -> Tensor:
        """[K, tokens, reads] -> [K, tokens, writes], by one place's values."""
        return read @ values.mT

    def factors(self) -> Factors:
        """Of the first candidate."""
        basis = self.basis
        by_place = zip(self.basis.places, self.values[0], strict=True)
        return {
            name: (self.mix(basis.down[name].T[None], values[None])[0].T, basis.up[name]) for name, values in by_place
        }

    def arrays(self) -> files.Arrays:
        where = {"everywhere": np.ones(1, np.float32)} if self.everywhere else {}
        return {"cores": self.values.detach().cpu().numpy()} | self.basis.arrays() | where

    def _digest_of_bytes(self) -> str:
        cores = files.digest_arrays({"cores": self.values.detach().cpu().numpy()})
        return files.digest([cores, self.basis.digest, list(self.values.shape), *([True] if self.everywhere else [])])


@dataclass(frozen=True, eq=False)
class Loras(Adapters):
    """Plain LoRAs that share their two matrices. The values are gates [K, places, rank] between those."""

    everywhere: bool = True

    @classmethod
    def of(cls, factors: Factors) -> "Loras":
        basis = Basis(*({name: pair[side] for name, pair in factors.items()} for side in (0, 1)))
        return cls(torch.ones(1, *basis.core_shape[:2]), basis)

    def untouched(self) -> Self:
        return self.with_values(self.values.new_zeros(1, *self.values.shape[1:]))

    def mix(self, read: Tensor, values: Tensor) -> Tensor:
        return read * values[:, None]

    def pruned(self) -> Self:
        """Without the directions that no candidate uses. That makes files smaller, and passes quicker."""
        used = self.values.flatten(0, 1).any(0)
        if used.all() or not used.any():
            return self
        down = {name: matrix[used] for name, matrix in self.basis.down.items()}
        up = {name: matrix[:, used] for name, matrix in self.basis.up.items()}
        return replace(self, values=self.values[..., used], basis=Basis(down, up))

    def arrays(self) -> files.Arrays:
        """The basis is made in half precision, so nothing is lost."""
        basis = {name: array.astype(np.float16) for name, array in self.basis.arrays().items()}
        return {"gates": self.values.detach().cpu().numpy()} | basis


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Adaptation:
    if "gates" in arrays:
        return Loras(torch.tensor(arrays["gates"]), Basis.read(arrays))
    if "cores" in arrays:
        return Adapters(torch.tensor(arrays["cores"]), Basis.read(arrays), "everywhere" in arrays)
    return Prompts(torch.tensor(arrays["prompts"]))
