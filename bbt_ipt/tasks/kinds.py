"""Tells a task's kind from its rows, and says so wherever that is only a guess."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Kind
from bbt_ipt.tasks.columns import SEVERAL_LABELS
from bbt_ipt.tasks.labels import MOST_LABELS
from bbt_ipt.tasks.names import ANSWER_NAMES, CHAT_NAMES, ReadOptions
from bbt_ipt.tasks.task import Row

_MOST_WORDS_OF_A_LABEL = 3


def evident_kind(rows: Sequence[Row], others: Sequence[Row], options: ReadOptions) -> Kind | None:
    """None if the answers are short and seldom recur: they may be rare labels, or short texts."""
    if len({frozenset(row.options) for row in rows}) > 1:
        return "choice"
    if rows[0].options or options.label_words:
        return "classification"
    if any(len(row.outputs) > 1 for row in rows):
        return "generation"
    counts = Counter(map(_answer, rows))
    repeated = sum(count for count in counts.values() if count > 1)
    texts = {row.text for row in rows}
    others = [row for row in others if row.text not in texts]
    recur_in_tests = bool(others) and len(counts) <= MOST_LABELS and all(_answer(row) in counts for row in others)
    if repeated >= len(rows) * (0.5 if len(counts) <= 10 else 0.8):
        return "classification"
    if sum(len(answer.split()) for answer in counts) > _MOST_WORDS_OF_A_LABEL * len(counts):
        return "generation"
    few = len(counts) <= 3 and all(len(answer.split()) <= 2 for answer in counts)
    return "classification" if recur_in_tests or few else None


def _answer(row: Row) -> str:
    return " ".join(row.outputs[0].split()).casefold().rstrip(".")


def guess_kind(name: str, rows: Sequence[Row], others: Sequence[Row], label_column: str) -> Kind:
    """Generation, if anything speaks for it."""
    known = set(map(_answer, rows))
    mostly_new = 2 * sum(_answer(row) not in known for row in others) > len(others)
    hold_digits = all(any(map(str.isdigit, answer)) and "_" not in answer for answer in known)
    doubt = f"{name} has {len(known):,} different short answers in {len(rows):,} rows"
    if not (
        mostly_new or hold_digits or len(known) > MOST_LABELS or label_column.lower() in (*ANSWER_NAMES, *CHAT_NAMES)
    ):
        raise BbtIptError(f"{doubt}, which may be labels or texts. Give --kind classification or --kind generation.")
    log.warning("%s, and is taken for generation. If they are labels, give --kind classification.", doubt)
    return "generation"


def refuse_tags(name: str, rows: Sequence[Row]) -> None:
    """A few names that recur in varying company are tags. Other wordings of an answer always come together."""
    sets = Counter(answer for accepted in {frozenset(row.outputs) for row in rows} for answer in accepted)
    if 2 * len(sets) <= len(rows) and sum(count > 1 for count in sets.values()) > len(sets) / 2:
        raise BbtIptError(f"{name} has lists of labels. {SEVERAL_LABELS}")


def refuse_joined_labels(name: str, rows: Sequence[Row], meant: Collection[object]) -> None:
    """A label that is other labels with a separator between them. `meant` are those that the user has listed."""
    parts = {row.outputs[0]: set(filter(None, re.split(r"\s*[#|;,+&/\[\]'\"]+\s*", row.outputs[0]))) for row in rows}
    alone = {part for pieces in parts.values() if len(pieces) == 1 for part in pieces}
    joined = next(
        (label for label, pieces in parts.items() if len(pieces) > 1 and pieces <= alone and label not in meant), None
    )
    if joined:
        raise BbtIptError(f"{name} has the label {joined[:60]!r}, which joins others. {SEVERAL_LABELS}")
