"""Tasks on the linearized model, and the fit that a search would find in them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.core import files
from bbt_ipt.core.records import Kind
from bbt_ipt.tuning.jobs.labels import ADAPTER_PRIOR, REACH

_ABSENT = -1e4
_NEWTON_STEPS = 4
_MOST_LOG_ODDS = -0.02


@dataclass(frozen=True)
class LinearTask:
    """With the code z, its scores are `scores + slopes @ z`."""

    kind: Kind
    scores: Tensor
    """[N, C]"""
    slopes: Tensor
    """[N, C, ...]"""
    targets: Tensor

    @classmethod
    def of(cls, kind: Kind, arrays: files.Arrays, targets: np.ndarray) -> Self:
        scores = torch.tensor(arrays["scores"]).clamp(min=_ABSENT)
        slopes = torch.from_numpy(arrays["slopes"])
        return cls(kind, scores, slopes, torch.tensor(targets))

    def __len__(self) -> int:
        return len(self.targets)

    def within(self, cores: Tensor) -> Self:
        """The task in a subspace: its slopes become [N, C, d]."""
        return replace(self, slopes=self.slopes.flatten(2).float() @ cores.flatten(1).T)


@dataclass(frozen=True)
class LinearFit:
    z: Tensor
    unit: Tensor


def fit(task: LinearTask) -> LinearFit:
    """Minimizes a search's objective, by Newton's method."""
    scores = task.scores
    slopes = task.slopes
    real = (task.scores > _ABSENT)[..., None]
    if task.kind != "generation":
        slopes = (slopes - slopes.sum(1, keepdim=True) / real.sum(1, keepdim=True)) * real
    if task.kind == "classification":
        scores = scores - scores.mean(0)
        slopes = slopes - slopes.mean(0)
    unit = REACH[task.kind] / (slopes.square().sum() / real.sum() + 1e-12).sqrt()
    slopes = slopes * unit
    if task.kind == "generation":
        # A log-probability can't grow without end, so the reference competes with one other answer: all the rest.
        odds = scores.clamp(max=_MOST_LOG_ODDS)
        rest = -odds.expm1()
        scores = F.pad(odds - rest.log(), (0, 1))
        slopes = F.pad(slopes / rest.clamp(min=0.2)[..., None], (0, 0, 0, 1))
    z = slopes.new_zeros(slopes.shape[-1])
    wanted = F.one_hot(task.targets, scores.shape[1])
    relative = slopes
    prior = ADAPTER_PRIOR * torch.eye(len(z))
    for step in range(_NEWTON_STEPS):
        odds = (scores + relative @ z).softmax(-1)
        gradient = torch.einsum("nc,ncd->d", odds - wanted, relative) + prior @ z
        # Where the model is sure and wrong the loss has no curvature, so early steps are damped.
        spread = odds.detach() + 0.5**step * real[..., 0] / scores.shape[1] / 2
        around = relative - (spread[..., None] * relative).sum(1, keepdim=True) / spread.sum(1)[:, None, None] * (
            task.kind != "generation"
        )
        weighted = (around * spread[..., None].sqrt()).flatten(0, 1)
        z = z - torch.linalg.solve(weighted.T @ weighted + prior, gradient)
    return LinearFit(z, unit)
