"""Our own files: JSON and safetensors, written atomically and never unpickled."""

import glob
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, numpy, safe_open

from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.validation import first_problem

DATA = Path(__file__).parents[1] / "data"
Arrays = dict[str, np.ndarray]
Array = TypeVar("Array")
Record = TypeVar("Record", bound=BaseModel)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_leftovers(path)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _remove_leftovers(path: Path) -> None:
    """The scratch files of processes that were killed while they wrote this path."""
    for scratch in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        writer = scratch.name.split(".")[-2]
        if writer.isdigit() and not psutil.pid_exists(int(writer)):
            scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], notes: object = None) -> None:
    """`notes` is JSON that travels in the same file, so that the two can't get out of step."""
    packed = {name: np.array(array, order="C", copy=None) for name, array in arrays.items()}
    with replacing(path) as scratch:
        scratch.write_bytes(numpy.save(packed, {"notes": json.dumps(notes), "seal": _seal(packed, json.dumps(notes))}))


def _seal(arrays: Mapping[str, np.ndarray], notes: str) -> str:
    return digest(
        [digest_arrays(arrays), {name: [array.shape, array.dtype.name] for name, array in arrays.items()}, notes]
    )


def is_whole(path: Path) -> bool:
    """For what can be made again, such as a checkpoint."""
    try:
        arrays, _ = read_arrays(path)
    except BbtIptError:
        return False
    # NaN may come from a precision that is no longer used.
    return not any(np.isnan(array).any() for array in arrays.values())


def check_unchanged(path: Path, changed_field: str | None) -> None:
    if changed_field:
        raise damaged(path, f"{changed_field} has been changed")


def damaged(path: Path, cause: str) -> BbtIptError:
    return BbtIptError(f"{path} is missing or damaged ({cause}). Restore it from a copy, or make it again.")


def read_json(path: Path, newest_format: int) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, first_line(error)) from error
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise damaged(path, "no format number")
    if record["format"] > newest_format:
        raise BbtIptError(
            f"{path} has format {record['format']}, and this release reads up to {newest_format}. Upgrade bbt-ipt."
        )
    return record


def validated(path: Path, record: type[Record], document: Mapping[str, Any]) -> Record:
    try:
        return record.model_validate_json(json.dumps(document))
    except ValidationError as error:
        raise damaged(path, first_problem(error)) from error


def nest(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {prefix + name: array for name, array in arrays.items()}


def unnest(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def read_arrays(path: Path, checksum: str | None = None) -> tuple[Arrays, Any]:
    try:
        with safe_open(path, "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
        notes = json.loads(metadata.get("notes", "null"))
    except (OSError, TypeError, ValueError, SafetensorError) as error:
        raise damaged(path, first_line(error)) from error
    seal_is_broken = "seal" in metadata and metadata["seal"] != _seal(arrays, metadata.get("notes", ""))
    if seal_is_broken or (checksum is not None and digest_arrays(arrays) != checksum):
        raise damaged(path, "its checksum differs")
    return arrays, notes


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def digest_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    return digest({name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in arrays.items()})
