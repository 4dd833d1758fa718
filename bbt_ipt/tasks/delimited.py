"""CSV and TSV as people save them: the separator, the quoting and where the header is."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, tee
from typing import Any

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.tasks.cells import is_blank

HEAD_ROWS = 50
MOST_LINE_CHARACTERS = 2_000_000
_FENCE = re.compile(r"```\w*\s*")
"""Around a table that was copied from a chat."""
_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;", ".txt": "\t"}


def empty(name: str) -> BbtIptError:
    return BbtIptError(f"{name} is empty. It needs a header and rows, such as 'text,label'.")


def header_merit(cells: Sequence[Any], is_known: Callable[[str], bool]) -> tuple[int, int]:
    filled = {str(cell) for cell in cells if not is_blank(cell)}
    return min(2, sum(map(is_known, filled))), min(2, len(filled))


def find_header(rows: Sequence[Sequence[Any]], is_known: Callable[[str], bool]) -> int | None:
    """The first row that names two known columns; or else the first that is more than a title."""
    merits = [header_merit(cells, is_known) for cells in rows]
    filled = [number for number, (_, width) in enumerate(merits) if width]
    if not filled:
        return None
    if merits[filled[0]][0]:
        return filled[0]
    # A label may be called "text" or "question", so one known name is no reason to skip wide rows.
    first_wide = next((number for number in filled if merits[number][1] > 1), None)
    if first_wide is not None and merits[first_wide][0]:
        return first_wide
    candidates = [n for n in filled if merits[n][0] == 2] or [n for n in filled if merits[n] == (1, 1)]
    return next(iter(candidates), filled[0] if first_wide is None else first_wide)


def _pick_separator(head: Sequence[str], suffix: str, is_known: Callable[[str], bool], header: bool) -> str:
    def merit(separator: str) -> tuple[int, int]:
        rows = [[cell.strip('" \n') for cell in line.split(separator)] for line in head]
        at = find_header(rows, is_known)
        if at is None:
            return 0, 0
        return header_merit(rows[at], is_known) if header else (0, min(map(len, filter(any, rows))))

    return max(_SEPARATORS[suffix], key=merit)


def _unlimited(reader: Iterator[list[str]]) -> Iterator[list[str]]:
    """The csv module's limit on a cell is low and global, so it is raised for one row at a time."""
    while True:
        before = csv.field_size_limit(MOST_LINE_CHARACTERS)
        try:
            cells = next(reader, None)
        finally:
            csv.field_size_limit(before)
        if cells is None:
            return
        yield cells


def _is_quoted(lines: Iterator[str]) -> bool:
    """Whether a TSV quotes as spreadsheets do. Research TSVs don't, and hold bare quotes.

    A quoted cell that spans lines and holds tabs is taken for two bare quotes with rows between.
    """
    parsed, raw = tee(lines)
    reader = csv.reader(parsed, delimiter="\t", strict=True)
    done = 0
    try:
        for cells in _unlimited(reader):
            text = "".join(islice(raw, reader.line_num - done))
            done = reader.line_num
            for cell in cells:
                is_bare = '"' in cell and '"{}"'.format(cell.replace('"', '""')) not in text
                if is_bare or ("\t" in cell and "\n" in cell):
                    return False
    except csv.Error:
        return False
    return True


def read_rows(
    name: str, open_lines: Callable[[], Iterator[str]], suffix: str, is_known: Callable[[str], bool], header: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line number and its cells."""
    head = list(islice(open_lines(), HEAD_ROWS))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0]) if head else None  # Excel's own first line
    separator = declared[1] if declared else _pick_separator(head, suffix, is_known, header)
    bare = separator == "\t" and not _is_quoted(open_lines())
    reader = csv.reader(
        open_lines(),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    number = 1
    width = 1
    try:
        for cells in _unlimited(reader):
            if _swallowed_rows(cells, separator, width):
                raise csv.Error("a quote opens here and closes rows later")
            is_no_row = (declared and number == 1) or (len(cells) == 1 and _FENCE.fullmatch(cells[0]))
            yield number, [] if is_no_row else cells
            number = reader.line_num + 1
            width = max(width, len(cells))
    except csv.Error as error:
        raise BbtIptError(
            f'{name}, line {number} cannot be read ({error}). Close the quote; inside quotes write " as "".'
        ) from error


def _swallowed_rows(cells: Sequence[str], separator: str, width: int) -> bool:
    """A cell over several lines in a row that comes out short: two stray quotes have paired up."""
    return 0 < len(cells) < width and any("\n" in cell and separator in cell for cell in cells)
