"""Suites of tasks: a folder of them or a TOML manifest, narrowed by a split file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from bbt_ipt.core.errors import BbtIptError, first_line, listed
from bbt_ipt.core.files import DATA
from bbt_ipt.core.settings import check_choice
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.sources import FEW_SHOT_FILE, SAMPLES, few_shot_files, is_saved_dataset, part_file, task_name
from bbt_ipt.tasks.tables import SUFFIXES
from bbt_ipt.tasks.task import Task
from bbt_ipt.tasks.toml import ReadingKeys, Text, read_toml

_NAMED_SUITES = {"samples": SAMPLES, "hub": DATA / "hub-suite.toml"}


class _ManifestEntry(ReadingKeys):
    source: Annotated[str, Field(description="given, as a path or a name that starts with hf:")]
    test: Text = None
    category: Text = None


@dataclass(frozen=True)
class SuiteEntry:
    """A task that has been found and not yet read."""

    name: str
    source: str
    test: str | None = None
    options: ReadOptions = field(default_factory=ReadOptions)
    category: str = ""

    def load(self, seed: int = 0) -> Task:
        task = load_task(self.source, self.test, self.options, seed)
        return replace(task, name=self.name, category=self.category or task.category)


def find_tasks(suite: str | Path, options: ReadOptions | None = None) -> dict[str, SuiteEntry]:
    options = options or ReadOptions()
    path = Path(suite) if Path(suite).exists() else _NAMED_SUITES.get(str(suite), Path(suite))
    if path.is_file() and path.suffix == ".toml":
        entries = _from_manifest(path, options)
    elif path.is_dir():
        entries = _from_folder(path, options)
    else:
        raise BbtIptError(f"{suite} is no suite. Give a folder of tasks or a TOML manifest.")
    return {entry.name: entry for entry in _distinct(entries, str(suite))}


def _distinct(entries: list[SuiteEntry], where: str) -> list[SuiteEntry]:
    names = [entry.name for entry in entries]
    if len(set(names)) < len(names) or not names:
        problem = f"two tasks named {max(names, key=names.count)!r}" if names else "no tasks"
        raise BbtIptError(f"{where} holds {problem}. It needs one folder or file for each task.")
    return entries


def is_task_folder(path: Path) -> bool:
    return path.is_dir() and bool(is_saved_dataset(path) or part_file(path, "train") or few_shot_files(path))


def _from_folder(folder: Path, options: ReadOptions) -> list[SuiteEntry]:
    if part_file(folder, "train") or is_saved_dataset(folder):
        raise BbtIptError(f"{folder} is one task, and a suite is a folder of tasks. Give its parent.")
    entries = [SuiteEntry(name, str(files[0]), None, options) for name, files in few_shot_files(folder).items()]
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$")) or FEW_SHOT_FILE.fullmatch(path.name):
            continue
        if is_task_folder(path) or (path / "task.toml").is_file():
            entries.append(SuiteEntry(path.name, str(path), None, options))
        elif path.suffix.lower() in SUFFIXES and path.suffix != ".txt":
            entries.append(SuiteEntry(path.stem, str(path), None, options))
    return entries


def _from_manifest(path: Path, options: ReadOptions) -> list[SuiteEntry]:
    def located(source: str) -> str:
        return source if source.startswith("hf:") else str(path.parent / source)

    tables = read_toml(path).get("tasks")
    if not isinstance(tables, dict):
        raise BbtIptError(f"{path} lists no tasks. Give each a [tasks.NAME] table with a source.")
    entries = []
    for name, written in tables.items():
        entry = _ManifestEntry.read(written, f"{path}, [tasks.{name}]")
        entry_options = replace(
            options, **{key: v for key, v in entry.given().items() if key in ReadingKeys.model_fields}
        )
        test = located(entry.test) if entry.test else None
        entries.append(SuiteEntry(name, located(entry.source), test, entry_options, entry.category or ""))
    return entries


def read_split(path: str | Path) -> dict[str, list[str]]:
    """{"train": seen tasks, "test": unseen tasks}"""
    try:
        split = json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BbtIptError(f"Cannot read the split file {path} ({first_line(error)}).") from error
    sides = {side: split.get(side, []) for side in ("train", "test")} if isinstance(split, dict) else {}
    if not any(sides.values()) or not all(isinstance(names, list) for names in sides.values()):
        raise BbtIptError(f'{path} is no split. It should read {{"train": [names], "test": [names]}}.')
    sides = {side: list(dict.fromkeys(map(str, names))) for side, names in sides.items()}
    both = set(sides["train"]) & set(sides["test"])
    if both:
        raise BbtIptError(f"{path} has {listed(sorted(both))} on both sides. A task is seen or unseen.")
    return sides


def pick(entries: Mapping[str, SuiteEntry], names: Sequence[str]) -> list[SuiteEntry]:
    missing = [name for name in names if name not in entries]
    if missing:
        raise BbtIptError(f"The suite has no task {listed(missing)}. Add it, or take it out of the list.")
    return [entries[name] for name in names]


def choose_tasks(
    tasks: Sequence[str | Path], suite: str | Path | None, split: str | Path | None, side: str, options: ReadOptions
) -> list[SuiteEntry]:
    """A sweep's tasks: sources as given, or a part of a suite."""
    names = [str(tasks)] if isinstance(tasks, str | Path) else [str(task) for task in tasks]
    if suite is None and len(names) == 1 and _is_suite(Path(names[0])):
        suite = names.pop()
    if suite is None:
        if split or not names:
            raise BbtIptError("Name the tasks, or give --suite; --split picks from a suite.")
        return _distinct([SuiteEntry(task_name(name), name, None, options) for name in names], "The list")
    check_choice("side", side, ("train", "test"))
    entries = find_tasks(suite, options)
    return pick(entries, names or (read_split(split)[side] if split else list(entries)))


def _is_suite(path: Path) -> bool:
    return path.suffix == ".toml" or (path.is_dir() and not is_task_folder(path))
