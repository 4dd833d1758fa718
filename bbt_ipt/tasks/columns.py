"""Finds the text, label and options columns of a table, and turns its records into rows."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.records import PART_SEPARATOR, Kind
from bbt_ipt.tasks.delimited import is_blank
from bbt_ipt.tasks.tables import SourceTable
from bbt_ipt.tasks.task import Row

MOST_CELL_CHARACTERS = 100_000
_TEXT_NAMES = ("text", "input", "sentence", "review", "message", "comment", "content", "tweet", "question")
_PAIR_NAMES = (("premise", "hypothesis"), ("sentence1", "sentence2"), ("question1", "question2"))
_LABEL_NAMES = ("label", "output", "target", "labels", "class", "category", "answer", "intent", "sentiment")
_OPTION_NAMES = ("options", "choices")


@dataclass(frozen=True)
class ReadOptions:
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    label_words: Mapping[str, str] = field(default_factory=dict)
    kind: Kind | None = None
    metric: str | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        columns = self.text_columns
        object.__setattr__(self, "text_columns", (columns,) if isinstance(columns, str) else tuple(columns))

    def is_known(self, cell: str) -> bool:
        pairs = (name for pair in _PAIR_NAMES for name in pair)
        names = (*self.text_columns, self.label_column or "label", *_TEXT_NAMES, *pairs, *_LABEL_NAMES)
        return _key(cell) in map(_key, names)


def _key(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def clean_label(label: str) -> str:
    """Labels that differ only by spaces or Unicode form are one label."""
    return " ".join(re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", label)).split())


def clean_text(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text)).strip()


def join_texts(names: Sequence[str], texts: Sequence[str]) -> str:
    if len(texts) == 1 or not any(texts):
        return texts[0]
    return PART_SEPARATOR.join(f"{name.strip().lower()}: {text}" for name, text in zip(names, texts, strict=True))


def _as_text(cell: Any, where: str) -> str:
    if isinstance(cell, list | tuple | dict | bytes):
        raise BbtIptError(f"{where} holds {type(cell).__name__} data where a text belongs. Pick another column.")
    if cell is None or cell != cell:  # NaN is how data frames say "missing"
        return ""
    text = json.dumps(cell) if isinstance(cell, bool) else str(cell)
    if len(text) > MOST_CELL_CHARACTERS:
        raise BbtIptError(f"{where} has a cell over the limit of {MOST_CELL_CHARACTERS:,} characters.")
    if re.search("[\ud800-\udfff]", text):
        raise BbtIptError(f"{where} holds half of a Unicode pair, as in a cut-off emoji. Remove it.")
    return text


@dataclass(frozen=True)
class Columns:
    table: SourceTable
    texts: tuple[str, ...]
    text_names: tuple[str, ...]
    """What the model is told that the texts are, whatever this file's header spells."""
    label: str | None
    options: str | None

    @classmethod
    def find(cls, table: SourceTable, wanted: ReadOptions, labelled: bool = True) -> "Columns":
        by_key = {_key(column): column for column in reversed(table.columns)}

        def first(names: Sequence[str], taken: Sequence[str | None] = ()) -> str | None:
            found = (name if name in table.columns else by_key.get(_key(name)) for name in names)
            return next((column for column in found if column and column not in taken), None)

        def missing(what: str, flag: str) -> BbtIptError:
            return BbtIptError(
                f"{table.name} has no {what} among {listed(table.columns)}. "
                f"Name it with {flag}, and check that the file has a header."
            )

        label = first([wanted.label_column] if wanted.label_column else _LABEL_NAMES) if labelled else None
        usual = (*((name,) for name in _TEXT_NAMES[:2]), *_PAIR_NAMES, *((name,) for name in _TEXT_NAMES[2:]))
        choices = [wanted.text_columns] if wanted.text_columns else usual
        names = next((names for names in choices if all(first([n], [label]) for n in names)), None)
        if names is None:
            raise missing(f"text column {listed(wanted.text_columns)}".strip(), "--text-column")
        texts = tuple(str(first([name])) for name in names)
        if labelled and label is None:
            raise missing(f"label column {wanted.label_column or ''}".strip(), "--label-column")
        return cls(table, texts, names, label, first(_OPTION_NAMES, [label, *texts]))

    def row(self, number: int, record: Mapping[str, Any]) -> Row:
        where = self.table.where(number)
        texts = [clean_text(_as_text(self._cell(record, column), where)) for column in self.texts]
        outputs = self._cell(record, self.label)
        options = self._cell(record, self.options)
        if isinstance(options, str) and options.lstrip().startswith("["):
            try:
                options = json.loads(options)
            except ValueError as error:
                raise BbtIptError(f'{where}: write the options as a JSON list, ["a", "b"].') from error
        return Row(
            join_texts(self.text_names, texts),
            self._texts(outputs if isinstance(outputs, list | tuple) else [outputs], where),
            self._texts(options, where) if isinstance(options, list | tuple) else (),
        )

    @staticmethod
    def _cell(record: Mapping[str, Any], column: str | None) -> Any:
        if column is None or column in record:
            return record.get(column or "\0")
        return next((cell for name, cell in record.items() if _key(name) == _key(column)), None)

    @staticmethod
    def _texts(cells: Sequence[Any], where: str) -> tuple[str, ...]:
        cleaned = (clean_label(_as_text(cell, where)) for cell in cells if not is_blank(cell))
        return tuple(dict.fromkeys(text for text in cleaned if text))
