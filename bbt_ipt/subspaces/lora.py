"""Subspaces of plain LoRAs. They are linear, and z = 0 is the untouched model."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Basis, Loras, Prompts
from bbt_ipt.core.records import ModelInfo
from bbt_ipt.subspaces.subspace import RANDOM, LowRankSubspace

MEASURED = "measured"


class LoraSubspace(LowRankSubspace):
    """Its weights are a basis, and "gates" [d, places, rank]."""

    kind = "lora"
    mixers = "gates"

    def _decode(self, z: Tensor) -> Loras:
        return Loras(torch.tensordot(z * self.unit, self.weights["gates"], 1), self.basis)

    @classmethod
    def random(cls, info: ModelInfo, directions: files.Arrays, *, dim: int, seed: int) -> "LoraSubspace":
        basis = Basis.read(directions)
        gates = np.random.default_rng([seed, dim]).standard_normal((dim, *basis.core_shape[:2]), np.float32)
        return cls(RANDOM, info, _weights(torch.from_numpy(gates), basis), seed=seed)

    @classmethod
    def measured(cls, info: ModelInfo, directions: files.Arrays, groups: int) -> "LoraSubspace":
        """Each number weighs the directions of a few neighbouring layers."""
        basis = Basis.read(directions)
        order = np.argsort([directions[f"depth/{name}"][0] for name in basis.places])
        parts = np.array_split(order, min(groups, len(order)))
        gates = torch.zeros(len(parts), *basis.core_shape[:2])
        for number, places in enumerate(parts):
            gates[number, places] = 1
        return cls(MEASURED, info, _weights(gates, basis), measured_dim=len(parts))

    def joined(self, other: "LoraSubspace") -> "LoraSubspace":
        """z is then this one's numbers, followed by the other's."""
        both = self, other.to(self.weights["gates"].device)
        places = sorted({name for part in both for name in part.basis.places})
        gates, down, up = [], {name: [] for name in places}, {name: [] for name in places}  # type: ignore[var-annotated]
        for part, spare in zip(both, both[::-1], strict=True):
            rank = part.basis.core_shape[1]
            by_place = dict(zip(part.basis.places, part.weights["gates"].unbind(1), strict=True))
            gates.append(torch.stack([by_place.get(name, part.weights["gates"][:, 0] * 0) for name in places], 1))
            for name in places:
                like = part.basis if name in by_place else spare.basis
                down[name].append(part.basis.down.get(name, like.down[name].new_zeros(rank, like.down[name].shape[1])))
                up[name].append(part.basis.up.get(name, like.up[name].new_zeros(len(like.up[name]), rank)))
        ours, theirs = gates
        diagonal = torch.cat([F.pad(ours, (0, theirs.shape[2])), F.pad(theirs, (ours.shape[2], 0))])
        basis = Basis(
            {name: torch.cat(down[name]) for name in places}, {name: torch.cat(up[name], 1) for name in places}
        )
        return replace(self, weights=_weights(diagonal, basis), measured_dim=self.measured_dim + other.measured_dim)


class NoDirections(LoraSubspace):
    """Where a search begins that has no learned codes, and has measured nothing yet."""

    @classmethod
    def of(cls, info: ModelInfo) -> "NoDirections":
        return cls(MEASURED, info, {"gates": torch.zeros(0, 0, 0)})

    def _decode(self, z: Tensor) -> Prompts:  # type: ignore[override]
        return Prompts(z.new_zeros(len(z), 0, self.model.hidden_size))

    def joined(self, other: LoraSubspace) -> LoraSubspace:
        return other.to(self.weights["gates"].device)


def _weights(gates: Tensor, basis: Basis) -> dict[str, Tensor]:
    return {"gates": gates} | files.nest("down/", basis.down) | files.nest("up/", basis.up)
