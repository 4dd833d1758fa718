"""Makes users' text inert in Markdown, LaTeX and spreadsheets."""

import json
import re
from collections.abc import Iterable, Sequence

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",
    "]": "{]}",
}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}
_LATIN_LETTERS = set(map(chr, range(0xC0, 0x100))) - set("ÐðÞþ")


def one_line(text: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", str(text))


def json_line(value: object) -> str:
    """JSON that stays one line for every reader, some of which also split at U+2028, and commands no terminal."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text)


def markdown(text: object) -> str:
    # An underscore between letters or digits is inert already.
    escaped = re.sub(r"([\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def fenced(text: str) -> str:
    """A block that shows the text exactly, and that the text can't end."""
    fence = "~" * max(3, 1 + max(map(len, re.findall("~+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [[markdown(cell) for cell in row] for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def latex(text: object) -> str:
    """pdflatex stops at a character that its fonts lack, so such a one is shown by its number."""

    def shown(character: str) -> str:
        is_known = character.isascii() or character in _LATIN_LETTERS
        return _LATEX.get(character, character if is_known else f"{{[U+{ord(character):04X}]}}")

    return "".join(map(shown, one_line(text)))


def spreadsheet(cell: object) -> str:
    """A cell that no spreadsheet takes for a formula. Plain numbers stay numbers."""
    text = "" if cell is None else str(cell)
    is_number = re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text)
    return f"'{text}" if re.match(r"[\t\r]|\s*[=+\-@＝＋－＠]", text) and not is_number else text
