"""Subspaces of adapters. They are linear, and z = 0 is the untouched model."""

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adapters
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import ModelInfo
from bbt_ipt.subspaces.subspace import RANDOM, LowRankSubspace

WRITES = 16
READS = 64
SURVEYED_ROWS = 32
FIRST_SIZE = 0.2
"""Before a search sets the unit, a standard normal z writes about this share of a layer's output."""
_MOST_RANDOM_WEIGHTS = 500_000_000


class AdapterSubspace(LowRankSubspace):
    """Its weights are a basis, and "cores" [d, places, writes, reads]."""

    kind = "adapter"
    mixers = "cores"
    approximates_by_omission = True

    def _decode(self, z: Tensor) -> Adapters:
        return Adapters(
            torch.tensordot(z * self.unit, self.weights["cores"], 1), self.basis, self.model.family == "causal"
        )

    @classmethod
    def random(cls, info: ModelInfo, survey: files.Arrays, *, dim: int, seed: int) -> "AdapterSubspace":
        """Random directions, scaled to what `Backend.survey` saw.

        A layer's input is mostly its mean, which moves all rows alike. So one direction reads that, and no other.
        """
        means = files.unnest("mean/", survey)
        sizes = files.unnest("sizes/", survey)
        shape = (dim, len(means), WRITES, READS)
        if np.prod(shape) > _MOST_RANDOM_WEIGHTS:
            raise BbtIptError("That random subspace would take over 2 GB. Lower --dim or --layers.")
        generator = np.random.default_rng([seed, dim])
        weights = {}
        written = FIRST_SIZE * max(size[2] for size in sizes.values())
        for name in sorted(means):
            mean = means[name]
            outputs, spread, _ = sizes[name]
            along = mean / (mean @ mean + 1e-12)
            down = generator.standard_normal((READS, len(mean)))
            down = (down - np.outer(down @ mean, along)) / (max(spread, 1e-3 * mean.std(), 1e-12) * len(mean) ** 0.5)
            weights[f"down/{name}"] = np.vstack([along, down[1:]])
            weights[f"up/{name}"] = generator.standard_normal((int(outputs), WRITES)) * written
        return cls.random_on(info, weights, dim=dim, seed=seed)

    @classmethod
    def random_on(cls, info: ModelInfo, basis: files.Arrays, *, dim: int, seed: int) -> "AdapterSubspace":
        shape = (dim, len(files.unnest("up/", basis)), WRITES, READS)
        arrays = basis | {"cores": np.random.default_rng([seed, dim, 1]).standard_normal(shape) / np.prod(shape) ** 0.5}
        weights = {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}
        return cls(RANDOM, info, weights, seed=seed)
