"""Rows to predict for. An empty row stays, as a row without text."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Framing
from bbt_ipt.tasks import tables
from bbt_ipt.tasks.columns import Columns
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.objects import object_table
from bbt_ipt.tasks.sources import open_test_table
from bbt_ipt.tasks.tables import SourceTable
from bbt_ipt.tasks.task import Row


def open_inputs(source: str, framing: Framing, options: ReadOptions) -> SourceTable:
    """A table; or plain lines, from standard input ("-") or a .txt file without a header."""
    options = replace(options, text_columns=options.text_columns or framing.text_columns)
    path = None if source == "-" else Path(source)
    if path is None or (
        path.suffix.lower() == ".txt" and path.is_file() and options.header and not _has_header(path, options)
    ):
        if len(framing.text_columns) > 1 or framing.kind == "choice":
            raise BbtIptError(
                "This run needs several columns a row, and plain lines have one. Give a CSV or JSON file."
            )
        lines = enumerate(tables.read_lines(path, options.encoding), 1)
        records = ((number, {"text": line.removesuffix("\n")}) for number, line in lines)
        return SourceTable(str(path or "Standard input"), ["text"], records, "line")
    return open_test_table(source, options)


def _has_header(path: Path, options: ReadOptions) -> bool:
    cells = next(tables.read_lines(path, options.encoding), "").split("\t")
    return len(cells) > 1 and any(map(options.is_known, cells))


def find_columns(table: SourceTable, framing: Framing, named: tuple[str, ...]) -> Columns:
    trained = framing.text_columns
    if not named and table.columns == [str(place + 1) for place in range(len(trained))]:
        named = tuple(table.columns)
    try:
        columns = Columns.find(table, ReadOptions(named or trained), labelled=False)
    except BbtIptError:
        if named or len(trained) > 1:
            raise
        columns = Columns.find(table, ReadOptions(), labelled=False)
    if len(columns.texts) != len(trained):
        raise BbtIptError(
            f"This run reads {len(trained)} text columns ({', '.join(trained)}). Name as many with --text-column."
        )
    return replace(columns, text_names=trained, options=columns.options if framing.kind == "choice" else None)


def rows_of_table(
    table: SourceTable, framing: Framing, named: tuple[str, ...] = ()
) -> Iterator[tuple[dict[str, Any], Row]]:
    columns = find_columns(table, framing, named)
    for number, record in table.records:
        row = columns.row(number, record)
        if framing.kind == "choice" and row.text and len(row.options) < 2:
            raise BbtIptError(f'{table.where(number)} needs a list of two or more "options" for this run.')
        yield record, row


def rows_of_objects(inputs: object, framing: Framing) -> Iterator[Row]:
    table = object_table("The input", inputs, names=framing.text_columns)
    named = tuple(table.columns) if len(table.columns) == 1 else ()
    return (row for _, row in rows_of_table(table, framing, named)) if table.columns else iter(())
