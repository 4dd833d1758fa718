"""Reads a task. The stages go one way, each in its own module: source, table, columns, rows, task."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.tasks.building import ReadRows, build_task
from bbt_ipt.tasks.kinds import evident_kind
from bbt_ipt.tasks.labels import as_labels, check_spellings, unify_forms
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.rows import read_rows
from bbt_ipt.tasks.sources import open_source, open_test_table
from bbt_ipt.tasks.tables import check_size
from bbt_ipt.tasks.task import Task


def load_task(
    source: object, test: object = None, options: ReadOptions | None = None, seed: int = 0, holds_out: bool = True
) -> Task:
    """`seed` matters only for a folder of ready-made draws, such as CrossFit's."""
    options = options or ReadOptions()
    for named in (source, test):
        if isinstance(named, str | Path):
            check_size(Path(named))
    opened = open_source(source, options, seed)
    columns, pool = read_rows(opened.train, options)
    # A pair's columns are named to the model, so other files must have the same ones.
    others = replace(options, text_columns=columns.text_names) if len(columns.texts) > 1 else options
    test_table = opened.test if test is None else open_test_table(test, others)
    tests, dev = (read_rows(table, others)[1] if table else [] for table in (test_table, opened.dev))
    task = build_task(opened.name, opened.facts, ReadRows(columns, pool, dev, tests), options, holds_out)
    return replace(task, source=_how_to_reload(source, test, options))


def rows_as_read(source: object, test: object, options: ReadOptions) -> Iterator[dict[str, Any]]:
    """A task's rows before any are drawn or held out: the training source's, then those of `test`."""
    tables = [open_source(source, options).train, *([open_test_table(test, options)] if test else [])]
    rows = [row for table in tables for row in read_rows(table, options)[1]]
    answered = [row for _, row in rows if row.outputs]
    kind = options.kind or (evident_kind(answered, (), options) if answered else "generation")
    if kind in ("classification", None):
        (rows,) = unify_forms(as_labels(rows))
        try:
            check_spellings(rows, options.label_words)
        except BbtIptError as error:
            log.warning("%s", error)
    for _, row in rows:
        output = row.outputs[0] if len(row.outputs) == 1 else row.outputs
        more = {"options": row.options, "earlier": [{"role": role, "content": said} for role, said in row.earlier]}
        yield {"input": row.text, "output": output} | {name: value for name, value in more.items() if value}


def load_again(source: dict[str, Any] | None, seed: int, moved: object = None) -> Task:
    """From a task's `source`, as a run saved it. `moved` stands in for its path."""
    try:
        saved = source or {"path": moved, "test": None, "options": {}}
        path = saved["path"]
        test = saved["test"]
        options = TypeAdapter(ReadOptions).validate_python(saved["options"])
    except (KeyError, ValidationError) as error:
        raise BbtIptError("The run's rows.source is damaged.") from error
    return load_task(path if moved is None else moved, test, options, seed)


def _how_to_reload(source: object, test: object, options: ReadOptions) -> dict[str, Any] | None:
    if not isinstance(source, str | Path) or not isinstance(test, str | Path | None):
        return None
    words = {str(label): str(word) for label, word in options.label_words.items()}
    path, test_path = (name and str(Path(name).resolve() if Path(name).exists() else name) for name in (source, test))
    return {"path": path, "test": test_path, "options": asdict(options) | {"label_words": words}}
