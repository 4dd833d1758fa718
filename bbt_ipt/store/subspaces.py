"""A learned subspace as a folder."""

from pathlib import Path
from typing import Any

import torch

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adapters, Loras
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import ModelInfo
from bbt_ipt.store import migration
from bbt_ipt.store.folders import SHIPPED, SUBSPACE_RECORD
from bbt_ipt.store.hub import locate
from bbt_ipt.store.runs import Run
from bbt_ipt.subspaces.adapter import AdapterSubspace
from bbt_ipt.subspaces.lora import LoraSubspace
from bbt_ipt.subspaces.prompt import PromptSubspace
from bbt_ipt.subspaces.record import SubspaceRecord
from bbt_ipt.subspaces.subspace import RANDOM, Subspace

WEIGHTS = "subspace.safetensors"
_ENDINGS = {"adapter": "adapter", "lora": "styles"}


def save_subspace(folder: Path, record: SubspaceRecord, arrays: files.Arrays) -> None:
    files.write_arrays(folder / WEIGHTS, arrays)
    document = {"format": migration.SUBSPACE_FORMAT, **record.model_dump()}
    files.write_json(folder / SUBSPACE_RECORD, document | {"seals": migration.subspace_seals(document)})


def find_subspace(name: str | Path) -> Path:
    """From a path, the name of a shipped subspace, or a hub repository."""
    shipped = not Path(name).exists() and (SHIPPED / name / SUBSPACE_RECORD).is_file()
    return SHIPPED / name if shipped else locate(name, SUBSPACE_RECORD, "subspace")


def is_subspace(name: str | Path) -> bool:
    """Of a folder or a shipped name."""
    return ((Path(name) if Path(name).exists() else SHIPPED / name) / SUBSPACE_RECORD).is_file()


def read_subspace_record(folder: Path) -> tuple[SubspaceRecord, dict[str, Any]]:
    """The record, checked, and as plain data in today's format."""
    path = folder / SUBSPACE_RECORD
    written = files.read_json(path, migration.SUBSPACE_FORMAT)
    record = files.validated(path, SubspaceRecord, document := migration.subspace(written))
    files.check_unchanged(path, migration.broken_seal(written, migration.subspace_seals(written), sealed_since=3))
    return record, document


def load_subspace(name: str | Path) -> Subspace:
    folder = find_subspace(name)
    record, _ = read_subspace_record(folder)
    arrays, _ = files.read_arrays(folder / WEIGHTS, record.checksum)
    weights = {key: torch.from_numpy(array).float() for key, array in arrays.items()}
    kind = LoraSubspace if "gates" in weights else AdapterSubspace if "cores" in weights else PromptSubspace
    subspace = kind(str(folder.resolve()) if Path(name).exists() else str(name), record.model, weights, record)
    for field in ("kind", "dim", "prompt_length"):
        if getattr(record, field) != getattr(subspace, field):
            raise files.damaged(folder / SUBSPACE_RECORD, f"{field}: its weights have {getattr(subspace, field)}")
    return subspace


def shipped_for(info: ModelInfo, kind: str) -> Subspace | None:
    """The one for this model's weights, whatever they are called here."""
    fitting = (
        path
        for path in sorted(SHIPPED.glob(f"*-{_ENDINGS[kind]}"))
        if read_subspace_record(path)[0].model.same_weights(info)
    )
    return next((load_subspace(path.name) for path in fitting), None)


def shipped_styles(model: str) -> Subspace:
    """By the model's name alone, where its weights are not at hand."""
    if not (SHIPPED / (name := f"{Path(model).name}-{_ENDINGS['lora']}")).is_dir():
        raise BbtIptError(
            f"No subspace of styles is shipped for {model}. Learn one with `bbt-ipt msf styles --model {model}`, "
            "and name its folder as the subspace."
        )
    return load_subspace(name)


def subspace_of_run(run: Run) -> Subspace:
    """The one in which the run's z is a point. A random one is drawn again."""
    record = run.record
    used = run.record.subspace
    tuned = run.solution.adaptation
    if used is None:
        raise BbtIptError(f"A {record.method} run has no point in a subspace. Name a run of `bbt-ipt ist`.")
    seed = record.seed if used.seed is None else used.seed
    subspace: Subspace
    if used.checksum != RANDOM:
        subspace = load_subspace(used.name)
    elif isinstance(tuned, Loras):
        subspace = LoraSubspace.random(record.model, tuned.basis.arrays(), dim=used.dim, seed=seed)
    elif isinstance(tuned, Adapters):
        subspace = AdapterSubspace.random_on(record.model, tuned.basis.arrays(), dim=used.dim, seed=seed)
    else:
        subspace = PromptSubspace.random(record.model, dim=used.dim, prompt_length=record.prompt_length, seed=seed)
    if subspace.checksum != used.checksum:
        raise BbtIptError(f"The subspace {used.name} has changed since the run. Restore it, or tune afresh.")
    return subspace.with_unit(used.unit)
