"""MSF for adapters: the tasks' slopes, a decoder learned on them, and a check on the real model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Basis
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import ModelInfo
from bbt_ipt.core.settings import ADAPTER_DIM
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.msf import slopes
from bbt_ipt.msf.cores import learn_cores
from bbt_ipt.msf.linearized import LinearTask, fit
from bbt_ipt.msf.seen import Learned, SeenTask
from bbt_ipt.subspaces.adapter import AdapterSubspace
from bbt_ipt.subspaces.record import TrainingCheck
from bbt_ipt.tasks.task import FramedRows

MOST_LABELS = 4
_ROWS_PER_SHOT = 1.5
_RENAMED_SHARE = 3
_STEPS_PER_TASK = 10
_CHECKED_ROWS = 16
_USUAL_UNIT = 2.0


def with_defaults(settings: MsfSettings, tasks: int) -> MsfSettings:
    dim = settings.dim if "dim" in settings.model_fields_set else ADAPTER_DIM
    return settings.changed(dim=dim, steps=settings.steps or _STEPS_PER_TASK * tasks)


def learn(seen: Sequence[SeenTask], settings: MsfSettings, compute: Compute, kept: Path) -> Learned:
    parts = framed_parts(seen, settings)
    basis, tasks = linearize(parts, settings, compute, kept)
    cores = learn_cores(tasks, dim=settings.dim, steps=settings.steps or 1, seed=settings.seed, alpha=settings.alpha)
    model = compute.local()
    arrays = {
        name: as_saved(array) for name, array in {"cores": scaled(cores, tasks).numpy(), **basis.arrays()}.items()
    }
    subspace = subspace_of(arrays, model.info)
    by_task = []
    losses = []
    with track("Checking on the real model", len(seen)) as update:
        for task, part, linear in zip(seen, parts, tasks, strict=False):
            figures, loss = _check(model, subspace, _on_part(task, part), linear, settings)
            by_task.append(figures)
            losses.append(loss)
            update(len(by_task), task.name)
    score = fmean(checked["reconstructed_score"] for checked in by_task)
    return Learned(arrays, [TrainingCheck(step=settings.steps, dev_loss=fmean(losses), dev_score=score)], by_task)


def linearize(
    parts: Sequence[FramedRows], settings: MsfSettings, compute: Compute, kept: Path
) -> tuple[Basis, list[LinearTask]]:
    basis = kept_basis(parts, settings.layers, compute, kept)
    return basis, [
        LinearTask.of(part.framing.kind, arrays, part.targets)
        for part, arrays in zip(parts, kept_slopes(parts, basis, compute, kept), strict=True)
    ]


def scaled(cores: Tensor, tasks: Sequence[LinearTask]) -> Tensor:
    """So that the probes which set a search's unit move the scores about as far as the search will."""
    return cores * median(float(fit(task.within(cores)).unit) for task in tasks) / _USUAL_UNIT


def subspace_of(arrays: files.Arrays, info: ModelInfo) -> AdapterSubspace:
    return AdapterSubspace("learned", info, {name: torch.from_numpy(array).float() for name, array in arrays.items()})


def _on_part(task: SeenTask, part: FramedRows) -> SeenTask:
    """The task with the labels that its slopes were taken for."""
    labels = part.framing.labels
    dev = tuple(row for row in task.dev.rows if not labels or row.outputs[0] in labels) or part.rows
    return replace(task, train=part, dev=FramedRows(part.framing, dev[:_CHECKED_ROWS]))


def _check(
    model: FrozenModel, subspace: AdapterSubspace, task: SeenTask, linear: LinearTask, settings: MsfSettings
) -> tuple[dict[str, Any], float]:
    """Fits the task's code on the linearized model, and judges it on the real one."""
    found = fit(linear.within(subspace.weights["cores"]))
    evaluator = task.evaluator(model, settings.recipe_parts, Meter())
    scaled_subspace = subspace.with_unit(float(found.unit))
    start = evaluator.check(scaled_subspace.centre)
    result = evaluator.check(scaled_subspace.decode(found.z[None]))
    scores = {"start_score": start.dev_score, "reconstructed_score": result.dev_score}
    return {**scores, "unit": scaled_subspace.unit, "code": [round(x, 3) for x in found.z.tolist()]}, result.dev_loss


def framed_parts(seen: Sequence[SeenTask], settings: MsfSettings) -> list[FramedRows]:
    """Each task's rows, then every third classification task again under another task's label words."""
    generator = np.random.default_rng(settings.seed)
    parts = [_cut_down(task.train, round(_ROWS_PER_SHOT * settings.shots), generator) for task in seen]
    labelled = [part for part in parts if part.framing.kind == "classification"]
    for part in labelled[::_RENAMED_SHARE]:
        lenders = [other.framing.words for other in labelled if len(other.framing.words) >= len(part.framing.words)]
        words = tuple(map(str, generator.permutation(lenders[generator.integers(len(lenders))])))
        parts.append(replace(part, framing=replace(part.framing, words=words[: len(part.framing.words)])))
    return parts


def _cut_down(train: FramedRows, most: int, generator: np.random.Generator) -> FramedRows:
    """A row costs a backward pass for each label, so a task with many gives a few of them."""
    framing = train.framing
    if framing.kind != "classification":
        return train.chunks(most // 2 + 1)[0]
    kept = sorted(generator.permutation(np.unique(train.targets))[:MOST_LABELS].tolist())
    if len(kept) < 2:
        return train.chunks(most)[0]
    turns = [np.flatnonzero(train.targets == label) for label in kept]
    numbers = [queue[turn] for turn in range(most) for queue in turns if turn < len(queue)][:most]
    labels, words = (tuple(names[n] for n in kept) for names in (framing.labels, framing.words))
    return FramedRows(replace(framing, labels=labels, words=words), train.take(numbers).rows)


def kept_basis(parts: Sequence[FramedRows], layers: int | None, compute: Compute, kept: Path) -> Basis:
    model = compute.local()
    path = kept / f"basis-{_key(compute, layers, [part.inputs.key for part in parts])}.safetensors"
    if not files.is_whole(path):
        files.write_arrays(path, slopes.principal_basis(model, parts, layers).arrays())
    # In half precision, as it will be saved.
    return Basis.read({name: as_saved(array).astype(np.float32) for name, array in files.read_arrays(path)[0].items()})


def as_saved(array: np.ndarray) -> np.ndarray:
    """Half precision, unless the numbers are too large or too small for it."""
    return array.astype(np.float16) if 1e-3 < np.abs(array).max() < 1e4 else array


def kept_slopes(parts: Sequence[FramedRows], basis: Basis, compute: Compute, kept: Path) -> list[files.Arrays]:
    paths = [kept / f"slopes-{_key(compute, basis.digest, part.inputs.key)}.safetensors" for part in parts]
    todo = [(part, path) for part, path in zip(parts, paths, strict=True) if not files.is_whole(path)]
    with track("Taking each task's slopes", len(todo)) as update:
        for done, (number, arrays) in enumerate(compute.spread(_slopes, [(basis, part) for part, _ in todo]), 1):
            files.write_arrays(todo[number][1], arrays)
            update(done, "")
    return [files.read_arrays(path)[0] for path in paths]


def _key(compute: Compute, *more: object) -> str:
    model = compute.local()
    return files.digest([model.info.weights or model.info.embedding_signs, model.info.precision(), *more])


def _slopes(compute: Compute, basis: Basis, rows: FramedRows) -> files.Arrays:
    return slopes.slopes_of(compute.local(), basis, rows)
