"""Labelled rows for a finished run, read as its training rows were."""

import unicodedata
from dataclasses import replace
from pathlib import Path

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Framing
from bbt_ipt.tasks.cells import as_label
from bbt_ipt.tasks.chat import ends_with_an_answer
from bbt_ipt.tasks.names import ANSWER_NAMES, CHAT_NAMES, ReadOptions, find_label_column, name_key
from bbt_ipt.tasks.objects import object_table
from bbt_ipt.tasks.rows import labelled_rows, with_checked_options
from bbt_ipt.tasks.sources import open_test_table
from bbt_ipt.tasks.tables import SourceTable, check_size
from bbt_ipt.tasks.task import Row
from bbt_ipt.tasks.unlabelled import find_columns


def labelled_table(data: object, framing: Framing, options: ReadOptions) -> SourceTable:
    if isinstance(data, str | Path):
        check_size(Path(data))
        return open_test_table(data, replace(options, text_columns=options.text_columns or framing.text_columns))
    return object_table("The data", data, options.label_column, framing.text_columns)


def rows_to_evaluate(
    table: SourceTable, framing: Framing, options: ReadOptions, trained_label: str | None
) -> tuple[list[Row], list[int]]:
    """The rows, and the number of each in its file."""
    if options.for_reward:
        numbered = labelled_rows(table, find_columns(table, framing, options.text_columns, for_reward=True))
        return [row for _, row in numbered], [number for number, _ in numbered]
    as_trained = replace(options, label_column=options.label_column or trained_label)
    label = find_label_column(table.columns, as_trained) or find_label_column(table.columns, options)
    conversations = next(
        (name for name in table.columns if any(ends_with_an_answer(row.get(name)) for row in table.head())), None
    )
    if conversations and not options.label_column and name_key(conversations) not in ANSWER_NAMES:
        label = conversations
    if label is None:
        raise BbtIptError(
            f"{table.name} has no label column among {listed(table.columns)}. "
            "Name it with --label-column, or use `bbt-ipt predict` for rows without labels."
        )
    others = replace(
        table, columns=[column for column in table.columns if column != label or name_key(label) in CHAT_NAMES]
    )
    columns = replace(find_columns(others, framing, options.text_columns), label=label, kind=framing.kind)
    numbered = labelled_rows(others, columns)
    if framing.kind != "generation":
        numbered = [(number, row._replace(outputs=tuple(map(as_label, row.outputs)))) for number, row in numbered]
    rows = [with_checked_options(table.where(n), row) if framing.kind == "choice" else row for n, row in numbered]
    if framing.labels:
        spelling = {_form(label): label for label in framing.labels} | {label: label for label in framing.labels}
        rows = [
            row._replace(
                outputs=tuple(spelling.get(output) or spelling.get(_form(output), output) for output in row.outputs)
            )
            for row in rows
        ]
        _check_known(table.name, rows, framing.labels)
    return rows, [number for number, _ in numbered]


def _form(label: str) -> str:
    return unicodedata.normalize("NFKC", label).removesuffix(".0")


def _check_known(name: str, rows: list[Row], labels: tuple[str, ...]) -> None:
    unknown = [row.outputs[0] for row in rows if row.outputs[0] not in labels]
    which = listed(dict.fromkeys(unknown))
    if len(unknown) == len(rows):
        raise BbtIptError(
            f"{name} has the labels {which}, and the run knows only {listed(labels)}. Check --label-column; "
            "for out-of-scope rows, use `bbt-ipt predict --abstain`."
        )
    if unknown:
        log.warning("%d rows of %s have labels that the run lacks (%s), and count as wrong.", len(unknown), name, which)
