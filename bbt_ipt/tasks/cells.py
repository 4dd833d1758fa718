"""What one cell means, whatever it came in: a missing value, a number, a text or a label."""

import json
import re
import unicodedata
from typing import Any

from bbt_ipt.core.errors import BbtIptError

MOST_CELL_CHARACTERS = 100_000


def plain(cell: Any) -> Any:
    """A value of Python's own. Every library's missing value becomes None."""
    if isinstance(cell, str):
        return cell
    for method in ("as_py", "tolist"):
        cell = getattr(cell, method)() if hasattr(cell, method) else cell
    if isinstance(cell, list | tuple):
        return [plain(inner) for inner in cell]
    if isinstance(cell, dict):
        return {key: plain(inner) for key, inner in cell.items()}
    return None if (cell != cell) is not False else cell  # pandas' NA is neither equal nor unequal to itself


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def as_text(cell: Any, where: str) -> str:
    """Text stays as typed. A whole number is one label whatever its type, as a missing value makes floats of ints."""
    if isinstance(cell, list | dict | bytes | set):
        raise BbtIptError(f"{where} holds {type(cell).__name__} data where a text belongs. Pick another column.")
    if cell is None:
        return ""
    whole = isinstance(cell, float) and cell.is_integer()
    text = json.dumps(cell) if isinstance(cell, bool) else str(int(cell) if whole else cell)
    if len(text) > MOST_CELL_CHARACTERS:
        raise BbtIptError(f"{where} has a cell over the limit of {MOST_CELL_CHARACTERS:,} characters. Shorten it.")
    if re.search("[\ud800-\udfff]", text):
        raise BbtIptError(f"{where} holds half of a Unicode pair, as in a cut-off emoji. Remove it.")
    return text


def as_label(cell: Any, where: str = "A label") -> str:
    """Labels that differ only by spaces or Unicode form are one label."""
    return " ".join(re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", as_text(plain(cell), where))).split())


def clean_text(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text)).strip()
