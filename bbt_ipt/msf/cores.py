"""Learns the decoder of an adapter subspace, on the linearized model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.core.progress import track
from bbt_ipt.msf.linearized import LinearTask, fit


def learn_cores(tasks: Sequence[LinearTask], *, dim: int, steps: int, seed: int, alpha: float) -> Tensor:
    """The paper's way: an adapter for each task, then an auto-encoder of them that also minimizes the tasks' loss."""
    shape = tasks[0].slopes.shape[2:]
    generator = np.random.default_rng(seed)
    fitted = []
    for task in tasks:
        # A fit of the whole core lies in the span of the task's slopes.
        span = torch.linalg.qr(task.slopes.flatten(2).flatten(0, 1).float().T)[0].T
        found = fit(task.within(span))
        fitted.append(found.unit * found.z @ span)
    sizes = torch.stack(fitted).norm(dim=1, keepdim=True) + 1e-12
    adapters = torch.stack(fitted) / sizes
    principal = torch.linalg.svd(adapters, full_matrices=False)[2][:dim]
    drawn = np.random.default_rng(seed).standard_normal((dim - len(principal), shape.numel()))
    spare = torch.tensor(drawn, dtype=torch.float32) / shape.numel() ** 0.5
    encoder, decoder = (torch.cat([principal, spare]).requires_grad_() for _ in range(2))
    adam = torch.optim.Adam([encoder, decoder], 0.02 / shape.numel() ** 0.5)
    with track("Training the auto-encoder", steps) as update, torch.enable_grad():
        for step, number in enumerate(generator.integers(len(tasks), size=steps)):
            task = tasks[number]
            rebuilt = encoder @ adapters[number] @ decoder
            scores = task.scores + task.slopes.flatten(2).float() @ rebuilt * sizes[number]
            scores = scores - scores.mean(0) if task.kind == "classification" else scores
            loss = F.softplus(-scores).mean() if task.kind == "generation" else F.cross_entropy(scores, task.targets)
            adam.zero_grad()
            (loss + alpha * (rebuilt - adapters[number]).square().sum()).backward()
            adam.step()
            update(step + 1, "")
    return decoder.detach().view(dim, *shape)
