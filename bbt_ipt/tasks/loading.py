"""Builds a checked task from a source: its kind, labels, metric and test rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast, get_args

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Kind
from bbt_ipt.measures.metrics import METRICS
from bbt_ipt.tasks.columns import Columns, ReadOptions
from bbt_ipt.tasks.delimited import is_blank
from bbt_ipt.tasks.labels import MOST_LABELS, Located, check_spellings, check_words, find_labels, unify_forms
from bbt_ipt.tasks.shots import hold_out
from bbt_ipt.tasks.sources import open_source, open_test_table
from bbt_ipt.tasks.tables import SourceTable, check_size
from bbt_ipt.tasks.task import Row, Task

MOST_ROWS = 1_000_000
MOST_HELD_OUT = 2_000


def load_task(source: object, test: object = None, options: ReadOptions | None = None, seed: int = 0) -> Task:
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
    pool, tests, dev = unify_forms(pool, tests, dev)

    kind = cast(Kind, options.kind or facts.kind or _infer_kind([row for _, row in pool], options))
    metric = options.metric or facts.metric or _default_metric(kind, pool)
    if kind not in get_args(Kind) or metric not in METRICS:
        raise BbtIptError(
            f"{opened.name} has the kind {kind!r} and the metric {metric!r}. "
            f"Kinds are {listed(get_args(Kind))}; metrics are {listed(METRICS)}."
        )
    if not (options.kind or facts.kind):
        read = f"text from {listed(columns.texts)} and labels from {columns.label!r}"
        log.info("%s is taken for a %s task, with %s; --kind overrides that.", opened.name, kind, read)
    if leaked := len({row.text for _, row in tests} & {row.text for _, row in pool + dev}):
        log.warning("%d test texts of %s are among its training rows, which flatters the score.", leaked, opened.name)
    labels: tuple[str, ...] = ()
    if kind == "classification":
        check_spellings(pool, [*options.label_words, *facts.labels])
        labels = find_labels(opened.train.name, pool, tests + dev, facts.labels)
    elif kind == "choice":
        pool, tests, dev = ([(w, _with_checked_options(w, row)) for w, row in part] for part in (pool, tests, dev))
    pool_rows, test_rows, dev_rows = (
        tuple(row if kind == "choice" else row._replace(options=()) for _, row in part) for part in (pool, tests, dev)
    )
    if not test_rows:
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
    (rows,) = unify_forms([row for table in tables for row in read_rows(table, options)[1]])
    if (options.kind or _infer_kind([row for _, row in rows], options)) == "classification":
        try:
            check_spellings(rows, options.label_words)
        except BbtIptError as error:
            log.warning("%s", error)
    for _, row in rows:
        output = row.outputs[0] if len(row.outputs) == 1 else row.outputs
        yield {"input": row.text, "output": output} | ({"options": row.options} if row.options else {})


def _how_to_reload(source: object, test: object, options: ReadOptions) -> dict[str, Any] | None:
    if not isinstance(source, str | Path) or not isinstance(test, str | Path | None):
        return None
    path, test_path = (name and str(Path(name).resolve() if Path(name).exists() else name) for name in (source, test))
    return {"path": path, "test": test_path, "options": asdict(options)}


def read_rows(table: SourceTable, options: ReadOptions) -> tuple[Columns, Located]:
    """Every labelled row of a table, with its place for messages."""
    columns = Columns.find(table, options)
    rows: Located = []
    for number, record in table.records:
        if all(is_blank(cell) or cell == [] for cell in record.values()):
            continue
        row, where = columns.row(number, record), table.where(number)
        if not row.outputs:
            raise BbtIptError(f"{where} has no label in {columns.label!r}. Fill it in or remove the row.")
        if not row.text:
            raise BbtIptError(f"{where} has no text in {listed(columns.texts)}. Fill it in or remove the row.")
        if len(rows) == MOST_ROWS:
            raise BbtIptError(f"{table.name} is over the limit of {MOST_ROWS:,} rows. Use a sample of it.")
        rows.append((where, row))
    if not rows:
        raise BbtIptError(f"{table.name} has a header and no rows. Add labelled rows.")
    return columns, rows


def _infer_kind(rows: Sequence[Row], options: ReadOptions) -> Kind:
    if len({frozenset(row.options) for row in rows}) > 1:
        return "choice"
    if rows[0].options or options.label_words:
        return "classification"
    counts = Counter(row.outputs[0].casefold().rstrip(".") for row in rows)
    repeated = sum(count for count in counts.values() if count > 1)
    few_and_short = len(counts) <= 3 and all(len(label.split()) <= 2 for label in counts)
    labels_recur = repeated >= len(rows) * (0.5 if len(counts) <= 10 else 0.8)
    several_answers = any(len(row.outputs) > 1 for row in rows)
    return "classification" if (labels_recur or few_and_short) and not several_answers else "generation"


def _default_metric(kind: str, pool: Located) -> str:
    if kind != "generation":
        return "macro_f1" if kind == "classification" else "accuracy"
    words = sum(len(row.outputs[0].split()) for _, row in pool) / len(pool)
    return "token_f1" if words < 5 else "rouge_l"


def _with_checked_options(where: str, row: Row) -> Row:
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
    if not test or {row.outputs[0] for row in pool} < set(labels):
        raise BbtIptError(f"{name} has too few different texts to hold some out. Add rows, or give --test.")
    log.info("%s has no test file, so %d of its %d rows are held out for testing.", name, len(test), len(rows))
    return pool, test
