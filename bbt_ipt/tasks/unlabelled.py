"""Rows to predict for. An empty row stays, as a row without text."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Framing
from bbt_ipt.tasks.cells import is_blank
from bbt_ipt.tasks.columns import Columns
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.objects import object_table
from bbt_ipt.tasks.sources import is_plain_lines, open_test_table, plain_lines
from bbt_ipt.tasks.tables import SourceTable
from bbt_ipt.tasks.task import Row


def open_inputs(source: str, framing: Framing, options: ReadOptions) -> SourceTable:
    """A table; or plain lines, from standard input ("-") or a .txt file without a header."""
    options = replace(options, text_columns=options.text_columns or framing.text_columns)
    path = None if source == "-" else Path(source)
    if path is None or is_plain_lines(path, options):
        if len(framing.text_columns) > 1 or framing.kind == "choice":
            raise BbtIptError(
                "This run needs several columns a row, and plain lines have one. Give a CSV or JSON file."
            )
        return plain_lines(path, options.encoding)
    return open_test_table(source, options)


def find_columns(table: SourceTable, framing: Framing, named: tuple[str, ...], for_reward: bool = False) -> Columns:
    trained = framing.text_columns
    if not named and table.columns == [str(place + 1) for place in range(len(trained))]:
        named = tuple(table.columns)
    try:
        columns = Columns.find(table, ReadOptions(named or trained, for_reward=for_reward), labelled=False)
    except BbtIptError:
        if named or len(trained) > 1:
            raise
        columns = Columns.find(table, ReadOptions(for_reward=for_reward), labelled=False)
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
    """Each is read by itself, so that no row's neighbours decide which of its cells is the text."""
    table = object_table("The input", inputs, names=framing.text_columns)
    for number, record in table.records:
        if all(map(is_blank, record.values())):
            yield Row("")
            continue
        named = tuple(record) if len(record) == 1 and isinstance(next(iter(record.values())), str) else ()
        alone = replace(table, columns=list(record), records=iter([(number, record)]))
        yield from (row for _, row in rows_of_table(alone, framing, named))
