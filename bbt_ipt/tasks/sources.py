"""Opens whatever a user names as a task: a file, a folder, a hub data set or objects in memory."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bbt_ipt.core.errors import BbtIptError, first_line, listed
from bbt_ipt.core.files import DATA
from bbt_ipt.core.progress import log
from bbt_ipt.core.quiet import quietly
from bbt_ipt.tasks import tables
from bbt_ipt.tasks.cells import as_text
from bbt_ipt.tasks.names import ReadOptions, find_label_column
from bbt_ipt.tasks.objects import is_dataset, object_table
from bbt_ipt.tasks.tables import SourceTable
from bbt_ipt.tasks.toml import TaskFacts, read_toml

SAMPLES = DATA / "samples"
_EXAMPLES = DATA / "examples"
"""Samples for chat models, which are no part of the suite."""
DEFAULT_SAMPLE = "support-tickets"
_MOST_HUB_ROWS = 20_000
_MOST_HUB_TEST_ROWS = 2_000
FEW_SHOT_FILE = re.compile(r"(?P<name>.+)_(?P<shots>\d+)_(?P<seed>\d+)_(?P<part>train|dev|test)\.(tsv|jsonl)")


@dataclass
class Source:
    name: str
    train: SourceTable
    test: SourceTable | None = None
    dev: SourceTable | None = None
    facts: TaskFacts = field(default_factory=TaskFacts)


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()


def task_name(source: str) -> str:
    if source.startswith("hf:"):
        parts = source.removeprefix("hf:").split("/")
        return "-".join(parts[1:] or parts)
    path = Path(source)
    named = FEW_SHOT_FILE.fullmatch(path.name)
    if named:
        return named["name"]
    return path.resolve().name if path.is_dir() else path.stem


def open_source(source: object, options: ReadOptions, seed: int = 0, whole: bool = False) -> Source:
    """Unless `whole`, a large hub data set is cut to a sample."""
    if not isinstance(source, str | Path):
        return _from_objects("task", source, options.label_column)
    if str(source).startswith("hf:"):
        return _from_hub(str(source), whole)
    path = Path(source)
    if not path.exists() and (SAMPLES / path.name).is_dir() and path.name == str(source):
        path = SAMPLES / path
    elif not path.exists() and str(source) in (example.stem for example in _EXAMPLES.iterdir()):
        path = _EXAMPLES / f"{source}.jsonl"
    if not path.exists():
        raise BbtIptError(f"There is no file or folder {path}. Check the path; hub data sets start with hf:.")
    if is_saved_dataset(path):
        with _reading_dataset(str(path), "Save it again with save_to_disk.") as datasets:
            return _from_objects(path.resolve().name, datasets.load_from_disk(str(path)))
    if path.is_dir():
        return _from_folder(path, options, seed)
    named = FEW_SHOT_FILE.fullmatch(path.name)
    if named and named["part"] == "train":
        siblings = (path.with_name(path.name.replace("_train.", f"_{part}.")) for part in ("test", "dev"))
        test, dev = (_open_file(file, options) if file.is_file() else None for file in siblings)
        return Source(named["name"], _open_file(path, options), test, dev)
    return Source(path.stem, _open_file(path, options))


def open_test_table(source: object, options: ReadOptions) -> SourceTable:
    """The test rows of a source that has some, or else all its rows."""
    opened = open_source(source, options, whole=True)
    named_train_file = isinstance(source, str | Path) and Path(source).is_file()
    return opened.train if named_train_file else opened.test or opened.train


def _open_file(path: Path, options: ReadOptions) -> SourceTable:
    if path.suffix == ".tsv" and FEW_SHOT_FILE.fullmatch(path.name):
        cells = (line.rstrip("\n").split("\t") for line in tables.read_lines(path, options.encoding))
        rows = ({"input": text, "output": outputs} for text, *outputs in cells)
        return tables.from_mappings(str(path), enumerate(rows, 1), "line")
    if options.for_reward and is_plain_lines(path, options):
        return plain_lines(path, options.encoding)
    return tables.open_table(path, options.encoding, options.is_known, options.header)


def few_shot_files(folder: Path) -> dict[str, list[Path]]:
    """CrossFit's and MetaICL's training files by task, in order of shots and seed."""
    matches = [m for file in folder.iterdir() if (m := FEW_SHOT_FILE.fullmatch(file.name))]
    files: dict[str, list[Path]] = {}
    for match in sorted(matches, key=lambda m: (m["name"], int(m["shots"]), int(m["seed"]), m[0])):
        if match["part"] == "train":
            files.setdefault(match["name"], []).append(folder / match[0])
    return files


def part_file(folder: Path, *stems: str) -> Path | None:
    files = (folder / f"{stem}{suffix}" for stem in stems for suffix in tables.SUFFIXES)
    return next((file for file in files if file.is_file()), None)


def _from_folder(folder: Path, options: ReadOptions, seed: int) -> Source:
    described = folder / "task.toml"
    facts = TaskFacts.read(read_toml(described), str(described)) if described.is_file() else TaskFacts()
    train = part_file(folder, "train")
    if train:
        parts = (part_file(folder, "test"), part_file(folder, "dev", "validation"))
        for file in filter(None, (train, *parts)):
            tables.check_size(file)
        test, dev = (_open_file(file, options) if file else None for file in parts)
        pool = _open_file(train, options)
        if test and not options.for_reward and _lacks_labels(test, pool, options):
            log.warning(
                "%s has no labels, so %s.", test.name, f"{dev.name} is the test set" if dev else "it is not used"
            )
            test = dev
            dev = None
        return Source(folder.resolve().name, pool, test, dev, facts)
    by_task = few_shot_files(folder)
    if len(by_task) != 1:
        found = f"files of several tasks ({listed(by_task)})" if by_task else "no file such as train.csv"
        raise BbtIptError(f"{folder} is not one task: it holds {found}. Name a task's folder or file.")
    (files,) = by_task.values()
    # Each of these files is one draw: take the one of this seed, or count through them.
    file = next((f for f in files if f.stem.endswith(f"_{seed}_train")), files[seed % len(files)])
    tables.check_size(file)
    source = open_source(file, options)
    source.facts = facts
    return source


def _lacks_labels(table: SourceTable, train: SourceTable, options: ReadOptions) -> bool:
    """As a benchmark's test file does: it has no such column, or only blanks in it, or a -1 that training lacks."""
    found, known = ({as_text(cell, "") for cell in _first_labels(each, options)} for each in (table, train))
    return bool(found) and found <= {"", "-1"} - known


def _first_labels(table: SourceTable, options: ReadOptions) -> list[object]:
    label = find_label_column(table.columns, options)
    return [str(cell) if isinstance(cell := record.get(label or ""), list | dict) else cell for record in table.head()]


@contextmanager
def _reading_dataset(name: str, fix: str) -> Iterator[Any]:
    import datasets

    bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        with quietly("datasets"):
            yield datasets
    except (OSError, ValueError, KeyError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise BbtIptError(f"Cannot load the data set {name} ({first_line(error)}). {fix}") from error
    finally:
        if bars:
            datasets.enable_progress_bars()


def _from_hub(address: str, whole: bool) -> Source:
    """hf:NAME[/CONFIG], where NAME is usually OWNER/NAME."""
    parts = address.removeprefix("hf:").split("/", 2)
    with _reading_dataset(address, "Write hf:OWNER/NAME or hf:OWNER/NAME/CONFIG.") as datasets:
        try:
            loaded = datasets.load_dataset("/".join(parts[:2]), *parts[2:])
        except FileNotFoundError:
            if len(parts) != 2:
                raise
            loaded = datasets.load_dataset(*parts)  # an old name without an owner, as in glue/sst2
    for split, rows in loaded.items():
        most = _MOST_HUB_ROWS if split == "train" or len(loaded) == 1 else _MOST_HUB_TEST_ROWS
        if len(rows) > most and not whole:
            log.info("%s: using %d of the %d rows of %s.", address, most, len(rows), split)
            loaded[split] = rows.select(np.sort(np.random.RandomState(0).permutation(len(rows))[:most]))
    return _from_objects(task_name(address), loaded)


def _from_objects(name: str, data: Any, label_column: str | None = None) -> Source:
    if not (isinstance(data, Mapping) and data and all(map(is_dataset, data.values()))):
        return Source(name, object_table(name, data, label_column))
    if "train" not in data and len(data) != 1:
        raise BbtIptError(f"{name} has no train split, only {listed(data)}. Save the split that you want.")
    tested = (data[split] for split in ("test", "validation", "validation_matched") if split in data)
    test = next((split for split in tested if not _hides_labels(split)), None) if "train" in data else None
    train = data["train"] if "train" in data else next(iter(data.values()))
    return Source(name, object_table(name, train), None if test is None else object_table(f"{name} test", test))


def _hides_labels(split: Any) -> bool:
    columns = [column for column, feature in (split.features or {}).items() if hasattr(feature, "int2str")]
    first = next(iter(split), None)
    return first is None or any(first[column] == -1 for column in columns)


def is_plain_lines(path: Path, options: ReadOptions) -> bool:
    """A .txt file without a header, where rows need no labels."""
    if not (path.suffix.lower() == ".txt" and path.is_file() and options.header):
        return False
    cells = next(tables.read_lines(path, options.encoding), "").split("\t")
    return not (len(cells) > 1 and any(map(options.is_known, cells)))


def plain_lines(path: Path | None, encoding: str) -> SourceTable:
    lines = enumerate(tables.read_lines(path, encoding), 1)
    records = ((number, {"text": line.removesuffix("\n")}) for number, line in lines)
    return SourceTable(str(path or "Standard input"), ["text"], records, "line")
