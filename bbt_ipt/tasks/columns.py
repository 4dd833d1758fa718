"""Finds the text, label and options columns of a table, and turns its records into rows."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.records import PART_SEPARATOR, Kind
from bbt_ipt.tasks.cells import as_label, as_text, clean_text
from bbt_ipt.tasks.names import (
    OPTION_NAMES,
    PAIR_NAMES,
    TEXT_NAMES,
    ReadOptions,
    find_label_column,
    first_column,
    name_key,
)
from bbt_ipt.tasks.tables import SourceTable
from bbt_ipt.tasks.task import Row

_TICKS = re.compile(r"[\[(]\s*(([01](\.0?)?|true|false)\b[\s,.]*){2,}[])]", re.I)
SEVERAL_LABELS = "Rows with several labels are not supported. Make a task of each label, or give --kind generation."


def join_texts(names: Sequence[str], texts: Sequence[str]) -> str:
    if len(texts) == 1 or not any(texts):
        return texts[0]
    return PART_SEPARATOR.join(f"{name.strip().lower()}: {text}" for name, text in zip(names, texts, strict=True))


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
        first = partial(first_column, table.columns)

        def missing(what: str, flag: str) -> BbtIptError:
            return BbtIptError(
                f"{table.name} has no {what} among {listed(table.columns)}. "
                + (
                    f"Name it with {flag}, or give --no-header if the file has none."
                    if wanted.header
                    else f"Give its number with {flag}."
                )
            )

        label = find_label_column(table.columns, wanted) if labelled else None
        options = first(OPTION_NAMES, [label, *wanted.text_columns])
        usual = (*((name,) for name in TEXT_NAMES[:2]), *PAIR_NAMES, *((name,) for name in TEXT_NAMES[2:]))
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
        return next((cell for name, cell in record.items() if name_key(name) == name_key(column)), None)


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
