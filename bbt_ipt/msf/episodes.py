"""Learns an adapter subspace for how well a fit on a few rows predicts other rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.core.progress import track
from bbt_ipt.msf.linearized import LinearTask, fit
from bbt_ipt.tuning.search import SearchRules

_TASKS_PER_STEP = 2
_MOST_SHOTS = 16
_COOLING = 0.7  # calibration would soften an overconfident fit


class Episodes(NamedTuple):
    """What users don't set. The experiment that chooses these does."""

    learns: str = "both"
    """The mixing of the "reads", or of "both" sides."""
    rate: float = 0.01
    relabelled_share: float = 0.5
    decay: float = 0.5
    """At the start, the nth read direction weighs n to the minus this."""


def first_cores(shape: tuple[int, ...], decay: float, seed: int) -> Tensor:
    cores = torch.tensor(np.random.default_rng(seed).standard_normal(shape), dtype=torch.float32)
    return cores * torch.arange(1.0, shape[-1] + 1) ** -decay


def draw(task: LinearTask, generator: np.random.Generator, relabelled_share: float) -> tuple[LinearTask, int]:
    """Some of a task's rows, and how many of them, from the first on, are its shots."""
    if task.kind != "classification":
        return task.take(generator.permutation(len(task))), len(task) // 2
    labels = generator.permutation(task.scores.shape[1])[: generator.integers(2, task.scores.shape[1] + 1)]
    targets = task.targets.numpy()
    if task.embeddings is not None and generator.random() < relabelled_share:
        centred = task.embeddings - task.embeddings.mean(0)
        targets = labels[(centred @ centred[generator.choice(len(task), len(labels))].T).argmax(1).numpy()]
    groups = [generator.permutation(np.flatnonzero(targets == label)) for label in labels]
    cuts = [min(_MOST_SHOTS, len(group) * 2 // 3) for group in groups]
    rows = np.concatenate([own for part in zip(*map(np.split, groups, np.c_[cuts]), strict=True) for own in part])
    part, columns = task.take(rows), torch.from_numpy(labels)
    own = torch.from_numpy((targets[rows, None] == labels).argmax(1))
    return replace(part, scores=part.scores[:, columns], slopes=part.slopes[:, columns], targets=own), sum(cuts)


def held_back_loss(task: LinearTask, shots: int, cores: Tensor, rules: SearchRules) -> Tensor:
    logits = fit(task.within(cores), shots, rules).logits[shots:]
    return F.cross_entropy(logits * (1 if task.kind == "generation" else _COOLING), task.targets[shots:])


def learn_cores(
    tasks: Sequence[LinearTask], *, dim: int, steps: int, seed: int, episodes: Episodes, rules: SearchRules
) -> Tensor:
    """[d, places, writes, reads]"""
    places, writes, reads = tasks[0].slopes.shape[2:]
    first, generator = first_cores((dim, places, writes, reads), episodes.decay, seed), np.random.default_rng(seed)
    reading, writing = (torch.eye(size).repeat(places, 1, 1) for size in (reads, writes))
    gains = torch.zeros(places, 1, 1)
    learned = [gains, *{"reads": [reading], "both": [reading, writing]}[episodes.learns]]
    adam = torch.optim.Adam([{"params": [own.requires_grad_()]} for own in learned], episodes.rate)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, steps)

    def cores() -> Tensor:
        return (3 * gains).exp() * writing @ first @ reading

    with track("Learning the subspace", steps) as update, torch.enable_grad():
        for step in range(steps):
            adam.zero_grad()
            for number in generator.integers(len(tasks), size=_TASKS_PER_STEP):
                task, shots = draw(tasks[number], generator, episodes.relabelled_share)
                if 1 < shots < len(task):
                    held_back_loss(task, shots, cores(), rules).backward()
            if torch.nn.utils.clip_grad_norm_(learned, 1.0).isfinite():
                adam.step()
                schedule.step()
            update(step + 1, "")
    return cores().detach()


def two_stage_cores(tasks: Sequence[LinearTask], *, dim: int, steps: int, seed: int, alpha: float) -> Tensor:
    """The paper's way: an adapter for each task, then an auto-encoder of them that also minimizes the tasks' loss."""
    shape, generator, rules = tasks[0].slopes.shape[2:], np.random.default_rng(seed), SearchRules()
    own = []
    for task in tasks:
        # A fit of the whole core lies in the span of the task's slopes.
        span = torch.linalg.qr(task.slopes.flatten(2).flatten(0, 1).float().T)[0].T
        found = fit(task.within(span), len(task), rules)
        own.append(found.unit * found.z @ span)
    sizes = torch.stack(own).norm(dim=1, keepdim=True) + 1e-12
    adapters = torch.stack(own) / sizes
    principal = torch.linalg.svd(adapters, full_matrices=False)[2][:dim]
    spare = first_cores((dim - len(principal), *shape), 0, seed).flatten(1) / shape.numel() ** 0.5
    encoder, decoder = (torch.cat([principal, spare]).requires_grad_() for _ in range(2))
    adam = torch.optim.Adam([encoder, decoder], 0.02 / shape.numel() ** 0.5)
    with track("Training the auto-encoder", steps) as update, torch.enable_grad():
        for step, number in enumerate(generator.integers(len(tasks), size=steps)):
            task, rebuilt = tasks[number], encoder @ adapters[number] @ decoder
            scores = task.scores + task.slopes.flatten(2).float() @ rebuilt * sizes[number]
            scores = scores - scores.mean(0) if task.kind == "classification" else scores
            loss = F.softplus(-scores).mean() if task.kind == "generation" else F.cross_entropy(scores, task.targets)
            adam.zero_grad()
            (loss + alpha * (rebuilt - adapters[number]).square().sum()).backward()
            adam.step()
            update(step + 1, "")
    return decoder.detach().view(dim, *shape)
