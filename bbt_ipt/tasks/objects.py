"""The one door for data in memory: containers of Python, numpy, pandas, Arrow and datasets become a table here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.tasks import tables
from bbt_ipt.tasks.cells import plain
from bbt_ipt.tasks.chat import messages_in
from bbt_ipt.tasks.tables import SourceTable

_ENDED = object()


class Labelled(NamedTuple):
    """Texts, with their labels in a container of their own."""

    texts: object
    labels: object


def paired(test: object) -> object:
    """Test rows may come as (texts, labels)."""
    is_pair = isinstance(test, tuple) and len(test) == 2 and not isinstance(test[0], Mapping | str)
    return Labelled(*test) if isinstance(test, tuple) and is_pair else test


def is_dataset(data: object) -> bool:
    """A data set's single column has features too."""
    return hasattr(data, "features") and hasattr(data, "with_format")


def object_table(name: str, data: object, label_column: str | None = None, names: Sequence[str] = ()) -> SourceTable:
    """`names` are for texts that come without any, if a run has fixed them."""
    texts, labels = data if isinstance(data, Labelled) else (data, None)
    records: Iterator[dict[str, Any]] = (_record(item, names) for item in _items(texts, names))
    if labels is not None:
        records = _with_labels(records, labels, label_column or "label")
    table = tables.from_mappings(name, enumerate(records, 1), may_be_empty=bool(names))
    return replace(table, holds_only_texts=labels is not None)


def _items(data: Any, names: Sequence[str] = ()) -> Iterable[Any]:
    """Each is a row by column, a row by position, or a single cell."""
    if is_dataset(data):
        return tables.with_label_names(data.with_format(None), data.features or {})
    if hasattr(data, "itertuples"):
        return data.rename(columns=str).to_dict("records")
    if hasattr(data, "to_pylist"):
        return data.to_pylist()
    fields = getattr(getattr(data, "dtype", None), "names", None)
    if fields:
        return _by_column({field: data[field] for field in fields})
    if isinstance(data, Mapping) or (names and hasattr(data, "keys") and names[0] in data):
        return _by_column(dict(data))
    if _is_cell(data):
        raise BbtIptError("Rows come in a list, an array or a table. Put a single text in brackets.")
    return data


def _is_cell(value: object) -> bool:
    return isinstance(value, str | bytes) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0


def _by_column(columns: Mapping[Any, Any]) -> Iterable[Any]:
    """A mapping that holds any single value is one row."""
    if any(map(_is_cell, columns.values())):
        return [columns]
    cells = [list(column.values() if isinstance(column, Mapping) else column) for column in columns.values()]
    lengths = set(map(len, cells))
    if len(lengths) > 1:
        raise BbtIptError(f"The columns {listed(columns)} differ in length ({listed(sorted(lengths))}).")
    return (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True))


def _record(item: Any, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(item, dict) and item.keys() == {"role", "content"}:
        raise BbtIptError("A single turn stands where a row belongs. Put each conversation in brackets of its own.")
    if hasattr(item, "keys"):
        return {str(column): cell for column, cell in dict(item).items()}
    item = plain(item)
    if item is None:
        return dict.fromkeys(names or ["text"])
    if messages_in(item) and not isinstance(item, str):
        return {"messages": item}
    texts = item if isinstance(item, list) else [item]
    if names and len(texts) != len(names):
        raise BbtIptError(f"This run reads {len(names)} texts a row ({', '.join(names)}), and one has {len(texts)}.")
    usual = ["text"] if len(texts) == 1 else [f"text {place + 1}" for place in range(len(texts))]
    return dict(zip(names or usual, texts, strict=True))


def labels_of(labels: object) -> Iterator[Any]:
    """Plain values, also from a table or array of one column."""
    for item in _items(labels):
        cell = plain(list(item.values()) if isinstance(item, Mapping) else item)
        yield cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _with_labels(records: Iterable[dict[str, Any]], labels: object, column: str) -> Iterator[dict[str, Any]]:
    for number, (record, label) in enumerate(zip_longest(records, labels_of(labels), fillvalue=_ENDED)):
        if not isinstance(record, dict) or label is _ENDED:
            fewer = "labels" if label is _ENDED else "texts"
            raise BbtIptError(f"The texts and labels differ in length: the {fewer} end after {number}.")
        yield record | {column: label}
