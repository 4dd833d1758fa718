"""Finds the text, label and options columns of a table, and turns its records into rows."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.records import PART_SEPARATOR, Kind
from bbt_ipt.tasks.cells import as_label, as_text, clean_text
from bbt_ipt.tasks.tables import SourceTable
from bbt_ipt.tasks.task import Row

_TEXT_NAMES = ("text", "input", "sentence", "review", "message", "comment", "content", "tweet", "question")
_PAIR_NAMES = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text 1", "text 2"),
    ("text_a", "text_b"),
    ("sentence_a", "sentence_b"),
    *(("question", other) for other in ("sentence", "context", "passage")),
)
_LABEL_NAMES = (
    "label",
    "output",
    "target",
    "labels",
    "class",
    "category",
    "answer",
    "intent",
    "sentiment",
    "answerKey",
)
_OPTION_NAMES = ("options", "choices")
_TICKS = re.compile(r"[\[(]\s*(([01](\.0?)?|true|false)\b[\s,.]*){2,}[])]", re.I)
SEVERAL_LABELS = "Rows with several labels are not supported. Make a task of each label, or give --kind generation."


@dataclass(frozen=True)
class ReadOptions:
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    label_words: Mapping[str, str] = field(default_factory=dict)
    kind: Kind | None = None
    metric: str | None = None
    encoding: str = "utf-8"
    header: bool = True

    def __post_init__(self) -> None:
        columns = self.text_columns
        object.__setattr__(
            self, "text_columns", (str(columns),) if isinstance(columns, str | int) else tuple(map(str, columns))
        )
        object.__setattr__(self, "label_column", None if self.label_column is None else str(self.label_column))

    def is_known(self, cell: str) -> bool:
        pairs = (name for pair in _PAIR_NAMES for name in pair)
        names = (*self.text_columns, self.label_column or "label", *_TEXT_NAMES, *pairs, *_LABEL_NAMES)
        return _key(cell) in map(_key, names)


def _key(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def join_texts(names: Sequence[str], texts: Sequence[str]) -> str:
    if len(texts) == 1 or not any(texts):
        return texts[0]
    return PART_SEPARATOR.join(f"{name.strip().lower()}: {text}" for name, text in zip(names, texts, strict=True))


def _first(table: SourceTable, names: Sequence[str], taken: Sequence[str | None] = ()) -> str | None:
    by_key = {_key(column): column for column in reversed(table.columns)}
    found = (name if name in table.columns else by_key.get(_key(name)) for name in names)
    return next((column for column in found if column and column not in taken), None)


def find_label_column(table: SourceTable, wanted: ReadOptions) -> str | None:
    of_two = ("2", "1") if not wanted.header and len(table.columns) == 2 else ()
    return (
        _first(table, [wanted.label_column])
        if wanted.label_column
        else _first(table, _LABEL_NAMES + of_two, wanted.text_columns)
    )


@dataclass(frozen=True)
class Columns:
    table: SourceTable
    texts: tuple[str, ...]
    text_names: tuple[str, ...]
    """What the model is told that the texts are, whatever this file's header spells."""
    label: str | None
    options: str | None
    kind: Kind | None

    @classmethod
    def find(cls, table: SourceTable, wanted: ReadOptions, labelled: bool = True) -> "Columns":
        first = partial(_first, table)

        def missing(what: str, flag: str) -> BbtIptError:
            return BbtIptError(
                f"{table.name} has no {what} among {listed(table.columns)}. "
                + (
                    f"Name it with {flag}, or give --no-header if the file has none."
                    if wanted.header
                    else f"Give its number with {flag}."
                )
            )

        label = find_label_column(table, wanted) if labelled else None
        options = first(_OPTION_NAMES, [label, *wanted.text_columns])
        usual = (*((name,) for name in _TEXT_NAMES[:2]), *_PAIR_NAMES, *((name,) for name in _TEXT_NAMES[2:]))
        rest = tuple(column for column in table.columns if column not in (label, options))
        all_the_rest = [rest] if rest and (table.holds_only_texts or (len(rest) == 1 and not wanted.header)) else []
        choices = [wanted.text_columns] if wanted.text_columns else [*usual, *all_the_rest]
        names = next((names for names in choices if all(first([n], [label]) for n in names)), None)
        if names is None:
            raise missing(f"text column {listed(wanted.text_columns)}".strip(), "--text-column")
        texts = tuple(str(first([name])) for name in names)
        if labelled and label is None:
            raise missing(f"label column {wanted.label_column or ''}".strip(), "--label-column")
        return cls(table, texts, names, label, options, wanted.kind)

    def row(self, number: int, record: Mapping[str, Any]) -> Row:
        where = self.table.where(number)
        texts = [clean_text(as_text(self._cell(record, column), where)) for column in self.texts]
        cell = self._cell(record, self.label)
        if self.kind != "generation" and _is_ticks(cell):
            raise BbtIptError(f"{where} has the labels {str(cell)[:40]}. {SEVERAL_LABELS}")
        options = _options(self._cell(record, self.options), where)
        outputs = _labels(cell if isinstance(cell, list) else [cell], where)
        answers = tuple(own if own in options.values() else options.get(own, own) for own in outputs)
        return Row(join_texts(self.text_names, texts), answers, tuple(dict.fromkeys(options.values())))

    def left_out(self, records: Sequence[Mapping[str, Any]]) -> list[str]:
        """The other columns that hold running text in most of these records."""
        others = (column for column in self.table.columns if column not in (*self.texts, self.label, self.options))
        holds_text = (
            name for name in others if 2 * sum(_is_running_text(own.get(name)) for own in records) > len(records)
        )
        return list(holds_text)

    @staticmethod
    def _cell(record: Mapping[str, Any], column: str | None) -> Any:
        if column is None or column in record:
            return record.get(column or "\0")
        return next((cell for name, cell in record.items() if _key(name) == _key(column)), None)


def _is_ticks(cell: Any) -> bool:
    """A 0 or 1 for each of several labels."""
    return bool(_TICKS.fullmatch(str(cell).strip()))


def _is_running_text(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_is_running_text, cell))
    # Some scripts put no spaces between words.
    return isinstance(cell, str) and len(re.findall(r"(?:^|\s)[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{2}", cell)) >= 3


def _labels(cells: Sequence[Any], where: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (as_label(cell, where) for cell in cells))))


def _options(cell: Any, where: str) -> dict[str, str]:
    """Each option's text, by the letter that an answer may give in its place."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        try:
            cell = json.loads(cell)
        except ValueError as error:
            raise BbtIptError(f'{where}: write the options as a JSON list, ["a", "b"].') from error
    if isinstance(cell, list) and cell and all(isinstance(own, dict) and "text" in own for own in cell):
        cell = {key: [own.get(key, own["text"]) for own in cell] for key in ("label", "text")}
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        cell = dict(zip(cell.get("label") or cell["text"], cell["text"], strict=False))
    pairs = cell.items() if isinstance(cell, dict) else zip(cell, cell, strict=True) if isinstance(cell, list) else ()
    return {as_label(key, where): text for key, own in pairs if (text := as_label(own, where))}
