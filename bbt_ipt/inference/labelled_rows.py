"""Streams a file through a tuned model, and writes its rows back with their predictions."""

import csv
from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from typing import Any

from bbt_ipt.core import files, markup
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import track
from bbt_ipt.inference.answering import Answerer
from bbt_ipt.store import folders
from bbt_ipt.tasks.cells import json_text
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.unlabelled import open_inputs, rows_of_table

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


class LabelledRows:
    """The rows of `source`, each with "prediction" and, where there are candidates, "confidence"."""

    def __init__(
        self, source: str, options: ReadOptions, answerer: Answerer, *, top_k: int | None, abstain: float | None
    ) -> None:
        self._source = source
        self._options = options
        self._framing = answerer.record.framing
        self._answer = answerer.answers
        self._added = answerer.field_names(top_k)
        self._fields = answerer.fields(top_k, abstain)
        self._total: int | None = None
        self._kept_files = answerer.run.source_files
        self._table = open_inputs(source, self._framing, options)
        columns = dict.fromkeys(self._table.columns)
        if source != "-":
            # A first pass finds a bad last row before the model has worked through all the others.
            self._total = 0
            for record, _ in rows_of_table(self._table, self._framing, options.text_columns):
                columns |= dict.fromkeys(record)
                self._total += 1
            self._table = open_inputs(source, self._framing, options)
        self._names = {column: self._free_name(column, columns) for column in columns}

    def _free_name(self, column: str, taken: Iterable[str]) -> str:
        """A user's own "prediction" column is kept, as "input_prediction"."""
        name = column
        while name in self._added or (name != column and name in taken):
            name = f"input_{name}"
        return name

    def __iter__(self) -> Iterator[dict[str, Any]]:
        ahead, behind = tee(rows_of_table(self._table, self._framing, self._options.text_columns))
        answers = self._answer(row for _, row in ahead)
        with track("Predicting", self._total) as update:
            for done, (answer, (record, _)) in enumerate(zip(answers, behind, strict=True), 1):
                renamed = {self._names[column]: value for column, value in record.items()}
                yield renamed | self._fields(answer)
                update(done, "")

    def json_lines(self) -> Iterator[str]:
        return map(json_text, self)

    def write(self, path: str | Path) -> None:
        path = Path(path)
        suffix = path.suffix.lower()
        folders.check_replaceable(path, [Path(self._source), *self._kept_files])
        if suffix not in (*_SEPARATORS, ".jsonl", ".ndjson", ".json"):
            raise BbtIptError(f"Cannot write {path}. Give --out a file name that ends in .csv, .tsv, .jsonl or .json.")
        with files.replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            if suffix in _SEPARATORS:
                columns = [*self._names.values(), *self._added]
                writer = csv.writer(file, delimiter=_SEPARATORS[suffix])
                writer.writerow(map(markup.spreadsheet, columns))
                writer.writerows([_cell(row.get(column)) for column in columns] for row in self)
            elif suffix == ".json":
                file.write("[")
                file.writelines(("," if number else "") + "\n" + line for number, line in enumerate(self.json_lines()))
                file.write("\n]\n")
            else:
                file.writelines(line + "\n" for line in self.json_lines())


def _cell(value: object) -> str:
    return markup.spreadsheet(json_text(value) if isinstance(value, dict | list | tuple | bool) else value)
