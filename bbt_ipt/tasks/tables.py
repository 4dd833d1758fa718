"""Streams the rows of a table from any supported source, with every value as it was typed."""

import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO
from zipfile import BadZipFile

from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.progress import log
from bbt_ipt.core.quiet import quietly
from bbt_ipt.tasks import delimited
from bbt_ipt.tasks.cells import JsonNumber, is_blank, plain
from bbt_ipt.tasks.delimited import MOST_LINE_CHARACTERS

MOST_BYTES = 1_000_000_000
_LABEL_PREFIX = "__label__"
MOST_JSON_BYTES = 200_000_000
SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".xlsx", ".parquet")

Record = tuple[int, dict[str, Any]]
"""A row's number in its file, and its cells by column. An empty row has no cells."""


@dataclass
class SourceTable:
    name: str
    columns: list[str]
    records: Iterator[Record]
    unit: str = "row"
    holds_only_texts: bool = False
    """Besides the label, so that columns need no known names."""

    def head(self) -> list[dict[str, Any]]:
        """The first records that hold anything. They are still to come from `records`."""
        first = list(islice(self.records, delimited.HEAD_ROWS))
        self.records = chain(first, self.records)
        return [record for _, record in first if not all(map(is_blank, record.values()))]

    def where(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


def open_table(path: Path, encoding: str, is_known: Callable[[str], bool], header: bool = True) -> SourceTable:
    """`is_known` says whether a cell names a column that we look for; it tells a header from a title."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise BbtIptError(f"There is no file {path}. Check the path.")
    if suffix not in SUFFIXES:
        raise BbtIptError(f"{path} has an unknown file type. Save it as one of {', '.join(SUFFIXES)}.")
    if not header and suffix in (".parquet", ".jsonl", ".ndjson", ".json"):
        raise BbtIptError(f"{path} names its own columns. Leave out --no-header.")
    if suffix in (".json", ".xlsx"):
        check_size(path, MOST_JSON_BYTES)
    if suffix == ".parquet":
        return from_mappings(str(path), enumerate(_parquet_rows(path), 1))
    if suffix == ".xlsx":
        return _from_cells(str(path), _sheet_rows(path, is_known), is_known, "row", header)
    lines = read_lines(path, encoding)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _from_json(str(path), lines if suffix != ".json" else read_lines(path, encoding, -1), suffix)
    if next(filter(str.strip, islice(lines, delimited.HEAD_ROWS)), "").startswith(_LABEL_PREFIX):
        return from_mappings(str(path), enumerate(map(_with_label_prefix, read_lines(path, encoding)), 1), "line")
    rows = delimited.read_rows(str(path), lambda: read_lines(path, encoding), suffix, is_known, header)
    return _from_cells(str(path), rows, is_known, "line", header)


def _with_label_prefix(line: str) -> dict[str, Any]:
    """A line of fastText's format."""
    label = rf"{_LABEL_PREFIX}(\S+)\s*(?:, )?"
    labels = re.findall(label, line)
    return {"text": re.sub(label, "", line).strip(), "label": "#".join(labels)} if line.strip() else {}


def check_size(path: Path, most: int = MOST_BYTES) -> None:
    if path.is_file() and path.stat().st_size > most:
        raise BbtIptError(f"{path} is over the limit of {most // 10**6:,} MB. Use a part of it.")


def read_lines(path: Path | None, encoding: str, longest: int = MOST_LINE_CHARACTERS) -> Iterator[str]:
    """Lines of a file, or of standard input, with every kind of line end turned into a newline."""
    name = str(path or "Standard input")
    try:
        with _open_text(path, "utf-8-sig" if encoding == "utf-8" else encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(longest), ""), 1):
                if len(line) == longest:
                    raise BbtIptError(f"{name}, line {number} is over the limit of {longest:,} characters.")
                if "\0" in line:
                    raise BbtIptError(
                        f"{name}, line {number} holds a NUL character. Remove it; or if the file is not {encoding}, "
                        "name its encoding, as in --encoding utf-16."
                    )
                yield line
    except UnicodeError as error:
        raise BbtIptError(
            f"{name} is not {encoding} text. Save it as UTF-8, or name its encoding, "
            "as in --encoding cp1252 or --encoding utf-16."
        ) from error
    except LookupError as error:
        raise BbtIptError(f"--encoding {encoding} is not known. Try utf-8, cp1252 or utf-16.") from error


@contextmanager
def _open_text(path: Path | None, encoding: str) -> Iterator[TextIO]:
    if path is None:
        yield io.TextIOWrapper(sys.stdin.buffer, encoding=encoding)
    else:
        with path.open(encoding=encoding) as file:
            yield file


def from_mappings(
    name: str, rows: Iterable[tuple[int, Any]], unit: str = "row", may_be_empty: bool = False
) -> SourceTable:
    def records() -> Iterator[Record]:
        for number, row in rows:
            if not isinstance(row, Mapping):
                raise BbtIptError(f'{name}, {unit} {number} is not an object such as {{"text": "..."}}.')
            yield number, {key: plain(cell) for key, cell in row.items()}

    rest = records()
    first = list(islice(rest, delimited.HEAD_ROWS))
    columns = list(dict.fromkeys(column for _, row in first for column in row))
    if not columns and not may_be_empty:
        raise delimited.empty(name)
    return SourceTable(name, columns, chain(first, rest), unit)


def _parse_json(text: str, name: str, first_line_number: int) -> Any:
    try:
        return json.loads(text, parse_float=JsonNumber, parse_int=JsonNumber, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        line = first_line_number + min(error.lineno, len(text.rstrip().split("\n"))) - 1
        raise BbtIptError(f"{name}, line {line} is not valid JSON ({error.msg}). Fix or remove it.") from error
    except RecursionError as error:
        raise BbtIptError(f"{name}, line {first_line_number} is nested too deeply to be a row.") from error


def _from_json(name: str, lines: Iterator[str], suffix: str) -> SourceTable:
    if suffix == ".json":
        lines = iter(whole := list(lines))
        filled = [line.strip() for line in whole if line.strip()]
        one_object_a_line = all(line.startswith("{") and line.endswith("}") for line in filled)
        if len(filled) == 1 or not one_object_a_line:
            return from_mappings(name, enumerate(_json_rows(_parse_json("".join(whole), name, 1), name), 1))
    rows = ((n, _parse_json(line, name, n) if line.strip() else {}) for n, line in enumerate(lines, 1))
    return from_mappings(name, rows, "line")


def _json_rows(document: Any, name: str) -> Sequence[Any]:
    """A list of rows, an object that holds one such list, or an object of columns."""
    if isinstance(document, list):
        return document
    values = list(document.values()) if isinstance(document, dict) else []
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1:
        return lists[0]
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    if values and not lists and isinstance(values[0], str):
        return [document]
    raise BbtIptError(f'{name} holds no single list of rows. Save it as [{{"text": ..., "label": ...}}, ...].')


def _from_cells(
    name: str, rows: Iterator[tuple[int, Sequence[Any]]], is_known: Callable[[str], bool], unit: str, has_header: bool
) -> SourceTable:
    head = list(islice(rows, delimited.HEAD_ROWS))
    at = delimited.find_header([cells for _, cells in head], is_known)
    if at is None:
        raise delimited.empty(name)
    if not has_header:
        numbers = [str(place + 1) for place in range(len(head[at][1]))]
        head = [(0, numbers), *head]
        at = 0
    elif above := [n for n, cells in head[:at] if not all(map(is_blank, cells))]:
        log.warning(
            "The header of %s is taken to be %s %d, and %d above it are left out.", name, unit, head[at][0], len(above)
        )
    header = ["" if cell is None else str(cell).strip() for cell in head[at][1]]
    columns: list[str] = []
    for place, title in enumerate(header, 1):
        if title in columns and is_known(title):
            raise BbtIptError(f"{name} has two columns named {title!r}. Rename or remove one.")
        columns.append(title if title and title not in columns else f"{title or 'column'} {place}")

    def records() -> Iterator[Record]:
        for number, cells in chain(head[at + 1 :], rows):
            if any(not is_blank(cell) for cell in cells[len(columns) :]):
                raise BbtIptError(
                    f"{name}, {unit} {number} has more cells than the header has names. "
                    "Put quotes around a text that holds the separator, or name the column."
                )
            named = zip(columns, header, cells, strict=False)
            repeats_header = has_header and [str(cell).strip() for cell in cells] == header
            kept = {column: cell for column, title, cell in named if title or not is_blank(cell)}
            yield number, {} if repeats_header else kept

    named_width = max(place for place, title in enumerate(header, 1) if title)
    return SourceTable(name, columns[:named_width], records(), unit)


def _sheet_rows(path: Path, is_known: Callable[[str], bool]) -> Iterator[tuple[int, Sequence[Any]]]:
    import openpyxl

    try:
        with quietly():
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            for number, row in enumerate(_data_sheet(path, book, is_known).iter_rows(), 1):
                yield number, [_shown(cell) for cell in row]
    except (BadZipFile, KeyError, ValueError, OSError, SyntaxError, zlib.error) as error:
        raise BbtIptError(f"{path} is not a workbook ({first_line(error)}). Save it again as xlsx.") from error


def _data_sheet(path: Path, book: Any, is_known: Callable[[str], bool]) -> Any:
    """The first visible sheet with the best header."""
    merits = {}
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        sheet.reset_dimensions()  # some programs write wrong ones
        head = islice(sheet.iter_rows(values_only=True), delimited.HEAD_ROWS)
        merits[sheet] = max((delimited.header_merit(cells, is_known) for cells in head), default=(0, 0))
    best = max(merits, key=merits.__getitem__)
    if sum(merit > (0, 0) for merit in merits.values()) > 1:
        log.warning("%s has several sheets; only %r is read.", path, best.title)
    return best


def _shown(cell: Any) -> Any:
    """A cell's value, with the zeros that a format such as 00 puts before it."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            features = {}
            if b"huggingface" in (file.schema_arrow.metadata or {}):
                import datasets

                features = datasets.Features.from_arrow_schema(file.schema_arrow)
            for batch in file.iter_batches(batch_size=512):
                yield from with_label_names(batch.to_pylist(), features)
    except (pyarrow.ArrowException, OSError) as error:
        raise BbtIptError(f"{path} is not a Parquet file ({first_line(error)}). Save it again.") from error


def with_label_names(rows: Iterable[dict[str, Any]], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Replaces `ClassLabel` numbers by their names. -1 marks a hidden label."""
    names = {column: feature.names for column, feature in features.items() if hasattr(feature, "int2str")}
    for row in rows:
        known = {c: names[c][row[c]] if row[c] is not None and row[c] >= 0 else None for c in names}
        yield row | known
