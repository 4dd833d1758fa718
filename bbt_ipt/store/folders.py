"""Output folders: never overwritten, used by one process at a time, and resumable."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError, Busy
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import ModelInfo
from bbt_ipt.core.validation import Validated
from bbt_ipt.store import migration

CONFIG = "config.json"
WORK = "work"
_LOCK = ".lock"
RUN_RECORD = "run.json"
SUBSPACE_RECORD = "subspace.json"
SHIPPED = files.DATA / "subspaces"
_SAVED_FILES = {
    *(RUN_RECORD, SUBSPACE_RECORD, CONFIG, "predictions.json", "README.md"),
    *("adapter_config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"),
}
_MODEL = "model.json"
_SET_ASIDE = "earlier-work"
_IN_WORDS = {
    "rows": "the data has changed",
    "tasks": "the tasks' data has changed",
    "subspace_checksum": "the subspace is another",
    "init": "--init is another run",
}


class _WithModel(Validated):
    format: int = 1
    model: ModelInfo


def _is_free(folder: Path) -> bool:
    # A process killed at its very start leaves only hidden scratch files.
    return not folder.exists() or (folder.is_dir() and all(p.name.startswith(".") for p in folder.iterdir()))


def is_unfinished(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and (folder / WORK).is_dir()


def begun_with(folder: Path) -> dict[str, Any]:
    """The configuration of the work in the folder, if there is any."""
    path = folder / CONFIG
    return migration.config(files.read_json(path, migration.CONFIG_FORMAT)) if path.is_file() else {}


def model_of(folder: Path) -> ModelInfo | None:
    """The model that the work in the folder was done with, if it says."""
    path = next((candidate for candidate in (folder / RUN_RECORD, folder / WORK / _MODEL) if candidate.is_file()), None)
    try:
        return files.validated(path, _WithModel, files.read_json(path, migration.RUN_FORMAT)).model if path else None
    except BbtIptError:
        return None


def note_model(work: Path, info: ModelInfo) -> None:
    files.write_json(work / _MODEL, _WithModel(model=info).model_dump())


def set_aside(work: Path, paths: Iterable[Path]) -> None:
    """Keeps work that a resumed run had no use for, where it outlasts that run."""
    for path in paths:
        (work.parent / _SET_ASIDE).mkdir(exist_ok=True)
        path.replace(work.parent / _SET_ASIDE / path.name)


def _differences(folder: Path, config: Mapping[str, Any]) -> list[str]:
    saved = begun_with(folder)
    return [
        _IN_WORDS.get(key) or f"{key.replace('_', ' ')} was {saved.get(key)!r}, now {value!r}"
        for key, value in config.items()
        if saved.get(key, value) != value and not (key == "subspace" and "subspace_checksum" in config)
    ]


def reopen(folder: Path, limits: Mapping[str, Any], results: Iterable[str]) -> None:
    """Lets the work go on under other limits. A finished result is kept, in a folder of its own."""
    with _locked(folder):
        begun = begun_with(folder)
        finished = [folder / name for name in results if (folder / name).is_file()]
        if finished:
            names = (folder / _SET_ASIDE / f"result-{number}" for number in count(1))
            kept = next(name for name in names if not name.exists())
            kept.mkdir(parents=True)
            (folder / WORK).mkdir(exist_ok=True)
            for path in finished:
                path.replace(kept / path.name)
            log.info("The earlier result is now in %s.", kept)
        files.write_json(folder / CONFIG, {**begun, **limits, "format": migration.CONFIG_FORMAT})


def is_set_aside(path: Path) -> bool:
    return _SET_ASIDE in path.parts


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise Busy(f"Another process is writing to {folder}. Wait for it, or choose another --out.") from error
    try:
        yield
    finally:
        lock.release()
        (folder / _LOCK).unlink(missing_ok=True)


def default_folder(base: Path, config_for: Callable[[Path], Mapping[str, Any]], resume: bool) -> Path:
    """`base`, then base-2 and so on: the last with this configuration if resuming, or the first free one."""
    match = None
    for number in count(1):
        folder = base if number == 1 else base.with_name(f"{base.name}-{number}")
        if _is_free(folder):
            break
        if resume and (folder / CONFIG).is_file() and not _differences(folder, config_for(folder)):
            match = folder
    return match or folder


def check_free(folder: Path) -> None:
    if not _is_free(folder):
        raise BbtIptError(f"{folder} already exists and holds other files. Choose another --out.")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder whose files move to `folder` only if the block succeeds."""
    check_free(folder)
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", ".", folder if folder.is_dir() else folder.resolve().parent) as scratch:
        yield Path(scratch)
        folder.mkdir(exist_ok=True)
        for made in sorted(Path(scratch).iterdir(), key=lambda made: made.name == RUN_RECORD):
            made.replace(folder / made.name)


def check_usable(folder: Path, config: Mapping[str, Any], resume: bool) -> None:
    if not (folder / CONFIG).is_file():
        return check_free(folder)
    if not resume:
        raise BbtIptError(f"{folder} already holds a run. Add --resume to go on with it, or choose another --out.")
    differences = _differences(folder, config)
    if differences:
        raise BbtIptError(
            f"{folder} was started with other settings ({'; '.join(differences[:3])}). "
            "Repeat those, or choose another --out."
        )


@contextmanager
def working_in(folder: Path, config: Mapping[str, Any], resume: bool) -> Iterator[Path]:
    """Yields the folder for checkpoints, which is removed once the block has succeeded."""
    check_usable(folder, config, resume)
    was_free = _is_free(folder)
    existed = folder.exists()
    work = folder / WORK
    folder.mkdir(parents=True, exist_ok=True)
    lock = ExitStack()
    lock.enter_context(_locked(folder))
    try:
        check_usable(folder, config, resume)
        if work.is_dir() and (void := migration.void_work(begun_with(folder), work)):
            log.warning("An earlier release began %s, and its work no longer applies, so the run starts again.", folder)
            set_aside(work, void)
        files.write_json(folder / CONFIG, {"format": migration.CONFIG_FORMAT, **config})
        work.mkdir(exist_ok=True)
        yield work
        shutil.rmtree(work)
        for scratch in folder.glob(".*.partial"):
            scratch.unlink()
    except BbtIptError:
        # Refused before any work: the corrected command should find the folder free.
        if was_free and work.is_dir() and all(entry.name == _MODEL for entry in work.iterdir()):
            shutil.rmtree(work)
            (folder / CONFIG).unlink()
        raise
    finally:
        lock.close()
        if not existed and not any(folder.iterdir()):
            folder.rmdir()


def check_replaceable(path: Path, inputs: Iterable[Path]) -> None:
    """No output takes the place of an input, or of a file of a run or a subspace. An input may be a folder."""
    if path.is_dir():
        raise BbtIptError(f"{path} is a folder. Give the name of a file.")
    if not path.exists():
        return
    place = path.resolve()
    if any(kept.exists() and (path.samefile(kept) or (kept.is_dir() and _is_part(place, kept))) for kept in inputs):
        raise BbtIptError(f"{path} is an input or the run's own data, which would be lost. Choose another name.")
    in_saved_work = any((place.parent / record).is_file() for record in (RUN_RECORD, SUBSPACE_RECORD, CONFIG))
    if in_saved_work and (place.suffix == ".safetensors" or place.name in _SAVED_FILES):
        raise BbtIptError(f"{path} is part of a saved run or subspace, which would be lost. Choose another name.")


def _is_part(path: Path, task_folder: Path) -> bool:
    return path.parent == task_folder.resolve() and path.stem in ("train", "test", "dev", "validation", "task")
