"""Builds a checked task from a source: its kind, labels, metric and test rows."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast, get_args

from pydantic import TypeAdapter, ValidationError

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Kind
from bbt_ipt.measures.metrics import METRICS
from bbt_ipt.tasks.cells import is_blank
from bbt_ipt.tasks.columns import Columns, ReadOptions
from bbt_ipt.tasks.kinds import evident_kind, guess_kind, refuse_tags
from bbt_ipt.tasks.labels import MOST_LABELS, Located, check_spellings, check_words, find_labels, unify_forms
from bbt_ipt.tasks.shots import hold_out
from bbt_ipt.tasks.sources import Source, open_source, open_test_table
from bbt_ipt.tasks.tables import SourceTable, check_size
from bbt_ipt.tasks.task import Row, Task

MOST_ROWS = 1_000_000
MOST_HELD_OUT = 2_000


def load_task(
    source: object, test: object = None, options: ReadOptions | None = None, seed: int = 0, holds_out: bool = True
) -> Task:
    """`seed` matters only for a folder of ready-made draws, such as CrossFit's."""
    options = options or ReadOptions()
    for named in (source, test):
        if isinstance(named, str | Path):
            check_size(Path(named))
    opened = open_source(source, options, seed)
    facts = opened.facts
    columns, pool = read_rows(opened.train, options)
    # A pair's columns are named to the model, so other files must have the same ones.
    others = replace(options, text_columns=columns.text_names) if len(columns.texts) > 1 else options
    test_table = opened.test if test is None else open_test_table(test, others)
    tests, dev = (read_rows(table, others)[1] if table else [] for table in (test_table, opened.dev))
    kind = _kind(opened, columns, pool, tests + dev, options)
    if kind == "classification":
        pool, tests, dev = unify_forms(pool, tests, dev)
    metric = options.metric or facts.metric or _default_metric(kind, pool)
    if kind not in get_args(Kind) or metric not in METRICS:
        raise BbtIptError(
            f"{opened.name} has the kind {kind!r} and the metric {metric!r}. "
            f"Kinds are {listed(get_args(Kind))}; metrics are {listed(METRICS)}."
        )
    if leaked := len({row.text for _, row in tests} & {row.text for _, row in pool + dev}):
        log.warning("%d test texts of %s are among its training rows, which flatters the score.", leaked, opened.name)
    labels: tuple[str, ...] = ()
    if kind == "classification":
        check_spellings(pool, [*options.label_words, *facts.labels])
        labels = find_labels(opened.train.name, pool, tests + dev, facts.labels, options.label_words)
    elif kind == "choice":
        pool, tests, dev = ([(w, with_checked_options(w, row)) for w, row in part] for part in (pool, tests, dev))
    pool_rows, test_rows, dev_rows = (
        tuple(row if kind == "choice" else row._replace(options=()) for _, row in part) for part in (pool, tests, dev)
    )
    if holds_out and not test_rows:
        pool_rows, test_rows = _hold_out(opened.name, pool_rows, labels)
    words = check_words(opened.name, labels, options.label_words or facts.label_words)
    return Task(
        name=opened.name,
        kind=kind,
        metric=metric,
        pool=pool_rows,
        test=test_rows,
        labels=labels,
        label_words=words,
        dev=dev_rows,
        category=facts.category or "",
        text_columns=columns.text_names,
        label_column=str(columns.label),
        source=_how_to_reload(source, test, options),
    )


def rows_as_read(source: object, test: object, options: ReadOptions) -> Iterator[dict[str, Any]]:
    """A task's rows before any are drawn or held out: the training source's, then those of `test`."""
    tables = [open_source(source, options).train, *([open_test_table(test, options)] if test else [])]
    rows = [row for table in tables for row in read_rows(table, options)[1]]
    if (options.kind or evident_kind([row for _, row in rows], (), options) or "classification") == "classification":
        (rows,) = unify_forms(rows)
        try:
            check_spellings(rows, options.label_words)
        except BbtIptError as error:
            log.warning("%s", error)
    for _, row in rows:
        output = row.outputs[0] if len(row.outputs) == 1 else row.outputs
        yield {"input": row.text, "output": output} | ({"options": row.options} if row.options else {})


def load_again(source: dict[str, Any] | None, seed: int, moved: object = None) -> Task:
    """From a task's `source`, as a run saved it. `moved` stands in for its path."""
    try:
        own = source or {"path": moved, "test": None, "options": {}}
        path, test, options = own["path"], own["test"], TypeAdapter(ReadOptions).validate_python(own["options"])
    except (KeyError, ValidationError) as error:
        raise BbtIptError("The run's rows.source is damaged.") from error
    return load_task(path if moved is None else moved, test, options, seed)


def _how_to_reload(source: object, test: object, options: ReadOptions) -> dict[str, Any] | None:
    if not isinstance(source, str | Path) or not isinstance(test, str | Path | None):
        return None
    words = {str(label): str(word) for label, word in options.label_words.items()}
    path, test_path = (name and str(Path(name).resolve() if Path(name).exists() else name) for name in (source, test))
    return {"path": path, "test": test_path, "options": asdict(options) | {"label_words": words}}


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
    for number, record in table.records:
        if all(is_blank(cell) or cell == [] for cell in record.values()):
            continue
        row, where = columns.row(number, record), table.where(number)
        if not row.outputs:
            raise BbtIptError(f"{where} has no label in {columns.label!r}. Fill it in or remove the row.")
        if not row.text:
            blank.append(number)
            continue
        if len(rows) == MOST_ROWS:
            raise BbtIptError(f"{table.name} is over the limit of {MOST_ROWS:,} rows. Use a sample of it.")
        rows.append((number, row))
    if blank and not rows:
        raise BbtIptError(f"{table.name} has no text in {listed(columns.texts)}. Name the texts with --text-column.")
    if blank:
        log.warning("%s has no text in %s %s, left out.", table.name, table.unit, listed(blank))
    if not rows:
        raise BbtIptError(f"{table.name} has a header and no rows. Add labelled rows.")
    return rows


def _kind(opened: Source, columns: Columns, pool: Located, others: Located, options: ReadOptions) -> Kind:
    rows, other_rows = ([row for _, row in part] for part in (pool, others))
    given = options.kind or opened.facts.kind or ("classification" if opened.facts.labels else None)
    if given != "generation":
        refuse_tags(opened.name, rows)
    if given:
        return cast(Kind, given)
    kind = evident_kind(rows, other_rows, options) or guess_kind(opened.name, rows, other_rows, str(columns.label))
    read = f"text from {listed(columns.texts)} and labels from {columns.label!r}"
    log.info("%s is a %s task, with %s; --kind overrides that.", opened.name, kind, read)
    return kind


def _default_metric(kind: str, pool: Located) -> str:
    if kind != "generation":
        return "macro_f1" if kind == "classification" else "accuracy"
    words = sum(len(row.outputs[0].split()) for _, row in pool) / len(pool)
    return "token_f1" if words < 5 else "rouge_l"


def with_checked_options(where: str, row: Row) -> Row:
    if not 2 <= len(row.options) <= MOST_LABELS:
        raise BbtIptError(f"{where} needs a list of 2 to {MOST_LABELS} different options. Correct the row.")
    if row.outputs[0] not in row.options:
        raise BbtIptError(
            f"{where} has the answer {listed(row.outputs[:1])}, which is not among its options. "
            "Give the right option's text."
        )
    return row


def _hold_out(name: str, rows: tuple[Row, ...], labels: Sequence[str]) -> tuple[tuple[Row, ...], tuple[Row, ...]]:
    pool, test = hold_out(rows, by_label=bool(labels), most=MOST_HELD_OUT)
    if not test or (labels and {row.outputs[0] for row in pool} < {row.outputs[0] for row in rows}):
        raise BbtIptError(f"{name} has too few different texts to hold some out. Add rows, or give --test.")
    log.info("%s has no test file, so %d of its %d rows are held out for testing.", name, len(test), len(rows))
    return pool, test
