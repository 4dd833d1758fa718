"""Streams a file through a tuned model, and writes its rows back with their predictions."""

import csv
import json
import math
from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from typing import Any

from bbt_ipt import files, markup
from bbt_ipt.errors import BbtIptError
from bbt_ipt.progress import track
from bbt_ipt.tasks.columns import ReadOptions
from bbt_ipt.tasks.tables import Typed
from bbt_ipt.tasks.unlabelled import open_inputs, rows_of_table
from bbt_ipt.tuned import Tuned

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_ADDED = ("prediction", "confidence")


class Predictions:
    """The rows of `source`, each with "prediction" and, where there are candidates, "confidence"."""

    def __init__(self, tuned: Tuned, source: str, options: ReadOptions) -> None:
        self._tuned, self._source, self._options = tuned, source, options
        self._framing = tuned._framing
        self._total: int | None = None
        self._table = open_inputs(source, self._framing, options)
        columns = dict.fromkeys(self._table.columns)
        if source != "-":
            # A first pass finds a bad last row before the model has worked through all the others.
            self._total = 0
            for record, _ in rows_of_table(self._table, self._framing, options.text_columns):
                columns |= dict.fromkeys(record)
                self._total += 1
            self._table = open_inputs(source, self._framing, options)
        self._added = _ADDED[:1] if self._framing.kind == "generation" else _ADDED
        self._names = {column: self._free_name(column, columns) for column in columns}

    def _free_name(self, column: str, taken: Iterable[str]) -> str:
        """A user's own "prediction" column is kept, as "input_prediction"."""
        name = column
        while name in self._added or (name != column and name in taken):
            name = f"input_{name}"
        return name

    def __iter__(self) -> Iterator[dict[str, Any]]:
        ahead, behind = tee(rows_of_table(self._table, self._framing, self._options.text_columns))
        answers = self._tuned._answer(row for _, row in ahead)
        with track("Predicting", self._total) as update:
            for done, ((prediction, odds), (record, _)) in enumerate(zip(answers, behind, strict=True), 1):
                confidence = None if odds is None else round(float(odds.max()), 4)
                own = {self._names[column]: value for column, value in record.items()}
                yield own | dict(zip(self._added, (prediction, confidence), strict=False))
                update(done, "")

    def write(self, path: Path) -> None:
        suffix = path.suffix.lower()
        if suffix not in (*_SEPARATORS, ".jsonl", ".ndjson", ".json") or path.is_dir():
            raise BbtIptError(f"Cannot write {path}. Give --out a file name that ends in .csv, .tsv, .jsonl or .json.")
        if path.exists() and Path(self._source).exists() and path.samefile(self._source):
            raise BbtIptError(f"{path} is the input file, which would be lost. Choose another --out.")
        with files.replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            if suffix in _SEPARATORS:
                columns = [*self._names.values(), *self._added]
                writer = csv.writer(file, delimiter=_SEPARATORS[suffix])
                writer.writerow(map(markup.spreadsheet, columns))
                writer.writerows([_cell(row.get(column)) for column in columns] for row in self)
            elif suffix == ".json":
                file.write("[")
                file.writelines(("," if number else "") + "\n" + json_line(row) for number, row in enumerate(self))
                file.write("\n]\n")
            else:
                file.writelines(json_line(row) + "\n" for row in self)


def _plain(value: Any) -> Any:
    if isinstance(value, Typed):
        return _plain(json.loads(value))
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(row: Any) -> str:
    return markup.json_line(_plain(row))


def _cell(value: Any) -> str:
    return markup.spreadsheet(json_line(value) if isinstance(value, dict | list | tuple | bool) else value)
