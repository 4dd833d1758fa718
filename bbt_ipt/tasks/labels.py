"""What counts as one label, and the checks on a task's labels and their words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.progress import log
from bbt_ipt.tasks.columns import clean_label
from bbt_ipt.tasks.task import Row

MOST_LABELS = 500
Located = list[tuple[str, Row]]
"""Rows, each with its place for messages."""


def _compatible(label: str) -> str:
    return unicodedata.normalize("NFKC", label)


def unify_forms(*parts: Located) -> list[Located]:
    """Full-width letters and the like become the label's commonest form. A label with one form stays as typed."""
    counts = Counter(label for part in parts for _, row in part for label in row.outputs + row.options)
    usual = {_compatible(label): label for label in sorted(counts, key=lambda label: (counts[label], label.isascii()))}
    if len(usual) == len(counts):
        return list(parts)

    def unified(labels: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(usual[_compatible(label)] for label in labels))

    return [
        [(where, Row(row.text, unified(row.outputs), unified(row.options))) for where, row in part] for part in parts
    ]


def check_spellings(rows: Located, meant: Collection[object] = ()) -> None:
    """`meant` are labels that the user has listed, and so knows to be different."""
    first: dict[str, str] = {}
    for where, row in rows:
        label = row.outputs[0]
        earlier = first.setdefault(_compatible(label).casefold().rstrip(".。") or label, label)
        if earlier != label and not (label in meant and earlier in meant):
            raise BbtIptError(
                f"{where} has the label {label!r}, and an earlier row {earlier!r}: they differ only by case or a "
                "full stop. Spell them alike, or give both --label-words if they are two labels."
            )


def find_labels(name: str, pool: Located, others: Located, declared: Sequence[object]) -> tuple[str, ...]:
    first_place: dict[str, str] = {}
    for where, row in pool:
        first_place.setdefault(row.outputs[0], where)
    if len(first_place) == 1:
        raise BbtIptError(f"{name} has only the label {listed(first_place)}. Add rows of at least one other.")
    if len(first_place) > MOST_LABELS:
        raise BbtIptError(
            f"{name} has {len(first_place):,} labels, over the limit of {MOST_LABELS}. "
            "Check --label-column, or use --kind generation."
        )
    labels = tuple(clean_label(str(label)) for label in declared) or tuple(sorted(first_place))
    for where, row in pool + others:
        if row.outputs[0] not in labels or row.outputs[0] not in first_place:
            among = "listed in task.toml" if row.outputs[0] in first_place else "among the training rows'"
            raise BbtIptError(
                f"{where} has the label {listed(row.outputs[:1])}, which is not {among} "
                f"({listed(labels)}). Correct it, or add it there."
            )
    return labels


def check_words(name: str, labels: Sequence[str], given: Mapping[Any, Any]) -> dict[str, str]:
    words = {clean_label(str(label)): clean_label(str(word)) for label, word in given.items()}
    if unknown := [label for label in words if label not in labels]:
        raise BbtIptError(f"--label-words names {listed(unknown)}, but the labels are {listed(labels) or 'none'}.")
    spoken = [words.get(label, label) for label in labels]
    if len(set(spoken)) < len(spoken) or not all(spoken):
        raise BbtIptError(f"--label-words leaves the words {listed(spoken)}. Give each label its own.")
    if mute := [word for word in spoken if re.fullmatch(r"(label|class|cat|c)?[\W\d_]*|[a-z]", word, re.I)]:
        advice = f"Give them words, as in --label-words '{mute[0]}=refund,...'."
        log.warning("The labels %s of %s tell the model nothing. %s", listed(mute), name, advice)
    return words
