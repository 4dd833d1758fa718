"""Cuts each source's rows into a pool and a test set, and writes a task only if its checksum is the committed one."""

import hashlib
import json
import random
import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError, first_line, listed
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.progress import log, track
from bbt_ipt.tasks.gym import readers
from bbt_ipt.tasks.gym.catalogue import Catalogue, Entry
from bbt_ipt.tasks.gym.readers import Parts, Read, Rows
from bbt_ipt.tasks.gym.repository import Repository

_MOST_TEST_ROWS = 400
_MOST_POOL_ROWS = 400
_MOST_FOR_A_LABEL = 160
_KEPT = ".sources"


def build_gym(catalogue: Catalogue, folder: Path, clones: Path | None, names: Collection[str] = ()) -> None:
    """What is there and verified stays, so a second call goes on where the first stopped."""
    wanted = {folder / "tasks" / name: entry for name, entry in catalogue.tasks.items()}
    wanted |= {folder / "large" / name: entry for name, entry in catalogue.large.items()}
    unknown = set(names) - {path.name for path in wanted}
    if unknown:
        raise BbtIptError(f"The gym has no task {listed(sorted(unknown))}. Leave out --task to get all.")
    if clones and not clones.is_dir():
        raise BbtIptError(f"There is no folder {clones}. Give --clones the folder that holds the clones.")
    todo = {
        path: entry
        for path, entry in wanted.items()
        if (not names or path.name in names) and not _is_built(path, entry)
    }
    for name, sides in catalogue.splits.items():
        files.write_text(folder / "splits" / f"{name}.json", json.dumps(sides, indent=1) + "\n")
    files.write_text(folder / "CREDITS.md", _credits(catalogue))
    repositories = {name: Repository(source, folder / _KEPT, clones) for name, source in catalogue.sources.items()}
    failures = []
    with track("Building tasks", len(todo)) as update:
        for done, (path, entry) in enumerate(todo.items(), 1):
            try:
                _write(path, entry, repositories[entry.source].read)
            except BbtIptError as error:
                failures.append(error)
            update(done, path.name)
    if failures:
        raise BbtIptError(f"{len(failures)} of the tasks are missing. {failures[0]} Then repeat the command.")
    shutil.rmtree(folder / _KEPT, ignore_errors=True)


def checksum(contents: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join(f"{name}\0".encode() + contents[name] for name in sorted(contents))).hexdigest()


def _file_names(entry: Entry) -> tuple[str, ...]:
    is_task = entry.reader in readers.READERS
    return ("task.toml", "train.jsonl", "test.jsonl") if is_task else ("train.csv", "test.csv", "out-of-scope.csv")


def _is_built(path: Path, entry: Entry) -> bool:
    found = {name: (path / name).read_bytes() for name in _file_names(entry) if (path / name).is_file()}
    return checksum(found) == entry.checksum


def _write(path: Path, entry: Entry, read: Read) -> None:
    try:
        contents = {name: text.encode() for name, text in contents_of(entry, read).items()}
    except (ValueError, LookupError, TypeError) as error:
        raise BbtIptError(f"The source of {path.name} is damaged ({first_line(error)}). Fetch it again.") from error
    if checksum(contents) != entry.checksum:
        raise BbtIptError(f"{path.name} came out with another checksum, and was not written. Fetch its source again.")
    for name, content in contents.items():
        if (path / name).is_file() and (path / name).read_bytes() != content:
            log.warning("%s was changed or damaged. It is kept as %s.changed, and written again.", path / name, name)
            (path / name).replace(path / f"{name}.changed")
        with files.replacing(path / name) as scratch:
            scratch.write_bytes(content)


def contents_of(entry: Entry, read: Read) -> dict[str, str]:
    if entry.reader not in readers.READERS:
        return readers.clinc_tables(read, **entry.arguments)
    pool, test = pool_and_test(readers.READERS[entry.reader](read, **entry.arguments), entry.kind == "classification")
    pool = [row for number, row in enumerate(pool) if number not in entry.tested_elsewhere]
    about: dict[str, object] = {"kind": entry.kind, "metric": entry.metric, "category": entry.category}
    about["source"] = entry.credit
    if entry.kind == "classification":
        about["labels"] = labels = sorted({row["output"] for row in pool})
        test = [row for row in test if row["output"] in labels]
    lines = {
        "task.toml": [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in about.items()],
        "train.jsonl": [json.dumps(row, ensure_ascii=False) for row in pool],
        "test.jsonl": [json.dumps(row, ensure_ascii=False) for row in test],
    }
    return {name: "".join(f"{line}\n" for line in part) for name, part in lines.items()}


def pool_and_test(parts: Parts, by_label: bool) -> tuple[Rows, Rows]:
    """A source with one set of rows gives two fifths of them to the test."""
    given, rest = map(_one_for_each_text, parts)
    given, rest = (given, rest) if rest else ([], given)
    random.Random(0).shuffle(rest)
    tested = min(_MOST_TEST_ROWS, len(rest) if given else 2 * len(rest) // 5)
    pool = []
    taken = Counter[str]()
    for row in _one_for_each_text(given + rest[tested:]):
        taken[group := row["output"] if by_label else ""] += 1
        if taken[group] <= (_MOST_FOR_A_LABEL if by_label else _MOST_POOL_ROWS):
            pool.append(row)
    return pool, rest[:tested]


def _one_for_each_text(rows: Rows) -> Rows:
    """Of the rows that have a text, and an answer that is among their options."""
    whole = (row for row in rows if row["input"] and row["output"] in filter(None, row.get("options", [row["output"]])))
    return list({row["input"]: row for row in whole}.values())


def _credits(catalogue: Catalogue) -> str:
    entries = (catalogue.tasks | catalogue.large).items()
    rows = [[name, entry.credit, catalogue.sources[entry.source].repository] for name, entry in entries]
    return (
        "# Credits\n\nThe texts and labels are the work of these data sets' authors. Licences differ by task, and some "
        "are for research only. The hate-speech tasks hold offensive text.\n\n"
        f"{markdown_table(['Task', 'Source', 'Read from'], rows)}\n"
    )
