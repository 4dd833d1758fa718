"""What one cell means, whatever it came in: a missing value, a number, a text or a label."""

import json
import math
import re
import unicodedata
from typing import Any

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.markup import json_line
from bbt_ipt.core.progress import log

MOST_CELL_CHARACTERS = 100_000


class JsonNumber(str):
    """A JSON number as it was written, since 1.0 and 1.10 may be labels."""

    __slots__ = ()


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
    if re.search("[\ud800-\udfff]", text):
        raise BbtIptError(f"{where} holds half of a Unicode pair, as in a cut-off emoji. Remove it.")
    return text


def as_input(cell: Any, where: str) -> str:
    text = as_text(cell, where)
    half = MOST_CELL_CHARACTERS // 2
    if len(text) > MOST_CELL_CHARACTERS:
        log.warning("%s is over the limit of %s characters, and loses its middle.", where, f"{MOST_CELL_CHARACTERS:,}")
    return clean_text(text if len(text) <= 2 * half else text[:half] + text[-half:])


def as_answer(cell: Any, where: str) -> str:
    """With its line breaks and case. An object becomes its JSON."""
    text = as_text(json_text(cell) if isinstance(cell, dict | list) else cell, where)
    if len(text) > MOST_CELL_CHARACTERS:
        raise BbtIptError(f"{where} has an answer over the limit of {MOST_CELL_CHARACTERS:,} characters. Shorten it.")
    return clean_text(text)


def json_text(value: Any) -> str:
    """One line, in which numbers stay as they were typed."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json_line(str(key))}: {json_text(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(json_text, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return str(value) if isinstance(value, JsonNumber) else json_line(value)


def as_label(cell: Any, where: str = "A label") -> str:
    """Labels that differ only by spaces or Unicode form are one label."""
    return " ".join(re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", as_text(plain(cell), where))).split())


def clean_text(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text)).strip()
