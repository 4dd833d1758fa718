"""From a table's columns to its labelled rows."""

import re

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.progress import log
from bbt_ipt.tasks.cells import is_blank
from bbt_ipt.tasks.columns import Columns
from bbt_ipt.tasks.labels import MOST_LABELS, Located
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.tables import SourceTable
from bbt_ipt.tasks.task import Row

MOST_ROWS = 1_000_000
_SUM_OF_A_SHEET = re.compile(r"(?i)((grand |sub-?)?totals?|sum|average|mean|count)( rows| prompts)?[:\s\d.,]*")


def read_rows(table: SourceTable, options: ReadOptions) -> tuple[Columns, Located]:
    """Every labelled row of a table, with its place for messages."""
    columns = Columns.find(table, options)
    if not options.text_columns and (unread := columns.left_out(table.head())):
        advice = "To use several columns, give --text-column for each."
        log.warning("%s: the model reads %s and not %s. %s", table.name, listed(columns.texts), listed(unread), advice)
    return columns, [(table.where(number), row) for number, row in labelled_rows(table, columns)]


def labelled_rows(table: SourceTable, columns: Columns) -> list[tuple[int, Row]]:
    rows: list[tuple[int, Row]] = []
    blank = []
    rejected = 0
    for number, record in table.records:
        if all(is_blank(cell) or cell == [] for cell in record.values()):
            continue
        if columns.is_rejected(record):
            rejected += 1
            continue
        row = columns.row(number, record)
        where = table.where(number)
        if not (row.outputs or columns.for_reward):
            raise BbtIptError(
                f"{where} has no {'answer' if columns.is_chat else 'label'} in {columns.label!r}. "
                "Fill it in or remove the row."
            )
        if not row.text:
            blank.append(number)
            continue
        if len(rows) == MOST_ROWS:
            raise BbtIptError(f"{table.name} is over the limit of {MOST_ROWS:,} rows. Use a sample of it.")
        rows.append((number, row))
    if columns.for_reward and len(rows) > 1 and _SUM_OF_A_SHEET.fullmatch(rows[-1][1].text):
        number, row = rows.pop()
        log.warning(
            "%s is %s, which looks like a sum and no prompt. It is left out.", table.where(number), listed([row.text])
        )
    if rejected:
        log.warning("%d rows of %s are marked as rejected or ignored, and are left out.", rejected, table.name)
    if blank and not rows:
        raise BbtIptError(f"{table.name} has no text in {listed(columns.texts)}. Name the texts with --text-column.")
    if blank:
        log.warning("%s has no text in %s %s, left out.", table.name, table.unit, listed(blank))
    if not rows:
        raise BbtIptError(f"{table.name} has no rows. Add {'prompts' if columns.for_reward else 'labelled rows'}.")
    return rows


def with_checked_options(where: str, row: Row) -> Row:
    if not 2 <= len(row.options) <= MOST_LABELS:
        raise BbtIptError(f"{where} needs a list of 2 to {MOST_LABELS} different options. Correct the row.")
    if row.outputs[0] not in row.options:
        raise BbtIptError(
            f"{where} has the answer {listed(row.outputs[:1])}, which is not among its options. "
            "Give the right option's text."
        )
    return row
