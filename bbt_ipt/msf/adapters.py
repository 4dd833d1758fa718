"""MSF for adapters: the tasks' slopes, a decoder learned on them, and a check on the real model."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Basis
from bbt_ipt.core.progress import track
from bbt_ipt.core.settings import MsfSettings
from bbt_ipt.msf import slopes
from bbt_ipt.msf.stage_one import SeenTask
from bbt_ipt.tasks.task import FramedRows

MOST_LABELS = 4
_ROWS_PER_SHOT = 1.5
_RENAMED_SHARE = 3


def framed_parts(seen: Sequence[SeenTask], settings: MsfSettings) -> list[FramedRows]:
    """Each task's rows, then every third classification task again under another task's label words."""
    generator = np.random.default_rng(settings.seed)
    parts = [_cut_down(task.train, round(_ROWS_PER_SHOT * settings.shots), generator) for task in seen]
    labelled = [part for part in parts if part.framing.kind == "classification"]
    for part in labelled[::_RENAMED_SHARE]:
        lenders = [own.framing.words for own in labelled if len(own.framing.words) >= len(part.framing.words)]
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
    numbers = [own[turn] for turn in range(most) for own in turns if turn < len(own)][:most]
    labels, words = (tuple(names[n] for n in kept) for names in (framing.labels, framing.words))
    return FramedRows(replace(framing, labels=labels, words=words), train.take(numbers).rows)


def kept_basis(parts: Sequence[FramedRows], layers: int | None, compute: Compute, kept: Path) -> Basis:
    model = compute.local()
    path = kept / f"basis-{_key(compute, layers, [astuple(part.inputs) for part in parts])}.safetensors"
    if not path.is_file():
        files.write_arrays(path, slopes.principal_basis(model, parts, layers).arrays())
    # In half precision, as it will be saved.
    return Basis.read({name: as_saved(own).astype(np.float32) for name, own in files.read_arrays(path)[0].items()})


def as_saved(array: np.ndarray) -> np.ndarray:
    """Half precision, unless the numbers are too large or too small for it."""
    return array.astype(np.float16) if 1e-3 < np.abs(array).max() < 1e4 else array


def kept_slopes(parts: Sequence[FramedRows], basis: Basis, compute: Compute, kept: Path) -> list[files.Arrays]:
    paths = [kept / f"slopes-{_key(compute, basis.digest, astuple(part.inputs))}.safetensors" for part in parts]
    todo = [(part, path) for part, path in zip(parts, paths, strict=True) if not path.is_file()]
    with track("Taking each task's slopes", len(todo)) as update:
        for done, (number, arrays) in enumerate(compute.spread(_slopes, [(basis, part) for part, _ in todo]), 1):
            files.write_arrays(todo[number][1], arrays)
            update(done, "")
    return [files.read_arrays(path)[0] for path in paths]


def _key(compute: Compute, *more: object) -> str:
    model = compute.local()
    return files.digest([model.info.fingerprint, str(model.model.dtype), *more])


def _slopes(compute: Compute, basis: Basis, rows: FramedRows) -> files.Arrays:
    return slopes.slopes_of(compute.local(), basis, rows)
