"""The subspaces that the experiments search: the shipped one, cuts of it, and smaller ones that MSF learns."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.msf.learning import learn_subspace
from bbt_ipt.msf.styles import STYLES
from bbt_ipt.store.subspaces import WEIGHTS, find_subspace, read_subspace_record, save_subspace

_STEPS, _BATCH_ROWS = 180, 12
_ALL = tuple(style.name for style in STYLES)


class Space(NamedTuple):
    """By default it is the shipped one."""

    name: str = "shipped"
    dim: int = len(STYLES)
    styles: tuple[str, ...] = _ALL
    random_step: float | None = None

    @property
    def is_small(self) -> bool:
        """With fewer numbers than styles, MSF has to learn it."""
        return self.dim < len(self.styles)


def made(space: Space, whole: str, compute: Compute, work: Path) -> str:
    """Its name, as `tune` takes it. `whole` is a subspace in which every style has a number of its own."""
    if space.random_step or space == Space():
        return "random" if space.random_step else whole
    folder = work / space.name
    if space.is_small:
        styles = [style for style in STYLES if style.name in space.styles]
        settings = MsfSettings.given(dim=space.dim, steps=_STEPS, batch_size=_BATCH_ROWS)
        learn_subspace([], settings, compute, out=folder, resume=True, styles=styles)
    elif not (folder / WEIGHTS).is_file():
        _cut(space, find_subspace(whole), folder)
    return str(folder)


def _cut(space: Space, whole: Path, folder: Path) -> None:
    """Keeps these styles' numbers. Spare numbers get random gates, as they do in MSF, where no style uses them."""
    (record, _), (arrays, _) = read_subspace_record(whole), files.read_arrays(whole / WEIGHTS)
    tasks = [task for task in record.tasks if task.name in space.styles]
    kept = arrays["gates"][[int(np.argmax(task.code)) for task in tasks]]
    spare = np.random.default_rng(0).normal(0, kept.astype(float).std(), (space.dim - len(kept), *kept.shape[1:]))
    arrays["gates"] = np.concatenate([kept, spare.astype(kept.dtype)])
    codes = np.eye(space.dim)[: len(tasks)].tolist()
    changes = {
        "tasks": [task.model_copy(update={"code": code}) for task, code in zip(tasks, codes, strict=True)],
        "dim": space.dim,
        "checksum": files.digest_arrays(arrays),
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_subspace(folder, record.model_copy(update=changes), arrays)
