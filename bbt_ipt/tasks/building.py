"""From rows to a checked task: its kind, labels, metric and test rows."""

from collections.abc import Sequence
from typing import NamedTuple, cast, get_args

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Kind
from bbt_ipt.measures.json_answers import are_records
from bbt_ipt.measures.metrics import JSON_MATCH, METRICS, REWARD
from bbt_ipt.tasks.columns import Columns
from bbt_ipt.tasks.kinds import evident_kind, guess_kind, refuse_joined_labels, refuse_tags
from bbt_ipt.tasks.labels import Located, as_labels, by_majority, check_spellings, check_words, find_labels, unify_forms
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.rows import with_checked_options
from bbt_ipt.tasks.shots import hold_out
from bbt_ipt.tasks.task import Row, Task
from bbt_ipt.tasks.toml import TaskFacts

MOST_HELD_OUT = 2_000


class ReadRows(NamedTuple):
    columns: Columns
    pool: Located
    dev: Located
    tests: Located


def build_task(name: str, facts: TaskFacts, read: ReadRows, options: ReadOptions, holds_out: bool) -> Task:
    columns, pool, dev, tests = read
    kind = "generation" if options.for_reward else _kind(name, facts, columns, pool, tests + dev, options)
    metric = REWARD if options.for_reward else options.metric or facts.metric or _default_metric(kind, pool, columns)
    if kind not in get_args(Kind) or (metric not in METRICS and not options.for_reward):
        raise BbtIptError(
            f"{name} has the kind {kind!r} and the metric {metric!r}. "
            f"Kinds are {listed(get_args(Kind))}; metrics are {listed(METRICS)}."
        )
    pool, dev, tests = _apart(name, pool, dev, tests)
    labels: tuple[str, ...] = ()
    if kind != "generation":
        pool, tests, dev = map(as_labels, (pool, tests, dev))
    if kind == "classification":
        pool, tests, dev = unify_forms(pool, tests, dev)
        refuse_joined_labels(name, [row for _, row in pool], [*options.label_words, *facts.labels])
        check_spellings(pool, [*options.label_words, *facts.labels])
        labels = find_labels(columns.table.name, pool, tests + dev, facts.labels, options.label_words)
    pool = by_majority(name, pool)
    pool_rows, test_rows, dev_rows = (
        tuple(with_checked_options(where, row) if kind == "choice" else row._replace(options=()) for where, row in part)
        for part in (pool, tests, dev)
    )
    if holds_out and not test_rows:
        pool_rows, test_rows = _hold_out(name, pool_rows, labels)
    return Task(
        name=name,
        kind=kind,
        metric=metric,
        pool=pool_rows,
        test=test_rows,
        labels=labels,
        label_words=check_words(name, labels, options.label_words or facts.label_words),
        dev=dev_rows,
        category=facts.category or "",
        text_columns=columns.text_names,
        label_column=columns.label or "",
        is_chat=columns.is_chat or options.for_reward,
        places={row: where for where, row in pool + dev + tests} if options.for_reward else {},
    )


def _apart(name: str, pool: Located, dev: Located, tests: Located) -> tuple[Located, Located, Located]:
    """No row may be on both sides. Test rows give way, unless none would be left."""

    def without(rows: Located, others: Located) -> Located:
        known = {row.prompt for _, row in others}
        return [(where, row) for where, row in rows if row.prompt not in known]

    unseen = without(tests, pool + dev)
    if unseen or not tests:
        leaked = len(tests) - len(unseen)
        if leaked:
            log.warning("%d test rows of %s are among its training rows, and are left out of the test.", leaked, name)
        return pool, dev, unseen
    spares_them = 2 * len(rest := without(pool, tests)) >= len(pool)
    then = "they are left out of training" if spares_them else "the test file is not used"
    log.warning("Every test text of %s is among its training rows, so %s.", name, then)
    return (rest, without(dev, tests), tests) if spares_them else (pool, dev, [])


def _kind(name: str, facts: TaskFacts, columns: Columns, pool: Located, others: Located, options: ReadOptions) -> Kind:
    rows, other_rows = ([row for _, row in part] for part in (pool, others))
    given = options.kind or facts.kind or ("classification" if facts.labels else None)
    if given != "generation":
        refuse_tags(name, rows)
    if given:
        return cast(Kind, given)
    is_one_reply = columns.is_chat and len({row.outputs for row in rows}) == 1
    is_dialogue = any(row.thought or row.begun for row in rows)
    kind = "generation" if is_one_reply or is_dialogue else evident_kind(rows, other_rows, options)
    kind = kind or guess_kind(name, rows, other_rows, str(columns.label))
    outputs = "answers" if kind == "generation" else "labels"
    read = f"text from {listed(columns.texts)} and {outputs} from {columns.label!r}"
    log.info("%s is a %s task, with %s; --kind overrides that.", name, kind, read)
    return kind


def _default_metric(kind: str, pool: Located, columns: Columns) -> str:
    if kind != "generation":
        return "macro_f1" if kind == "classification" else "accuracy"
    if are_records([row.outputs for _, row in pool]):
        return JSON_MATCH
    words = sum(len(row.outputs[0].split()) for _, row in pool) / len(pool)
    return "chrf" if columns.is_chat else "token_f1" if words < 5 else "rouge_l"


def _hold_out(name: str, rows: tuple[Row, ...], labels: Sequence[str]) -> tuple[tuple[Row, ...], tuple[Row, ...]]:
    pool, test = hold_out(rows, by_label=bool(labels), most=MOST_HELD_OUT)
    if not test or (labels and {row.outputs[0] for row in pool} < {row.outputs[0] for row in rows}):
        raise BbtIptError(f"{name} has too few different texts to hold some out. Add rows, or give --test.")
    log.info("%s has no test file, so %d of its %d rows are held out for testing.", name, len(test), len(rows))
    return pool, test
