"""What counts as one label, and the checks on a task's labels and their words."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.limits import MOST_OPTIONS
from bbt_ipt.core.progress import log
from bbt_ipt.tasks.cells import as_label
from bbt_ipt.tasks.task import Row

MOST_LABELS = MOST_OPTIONS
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
        [(where, row._replace(outputs=unified(row.outputs), options=unified(row.options))) for where, row in part]
        for part in parts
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


def find_labels(
    name: str, pool: Located, others: Located, declared: Sequence[object], worded: Collection[object] = ()
) -> tuple[str, ...]:
    """A label may lack training rows only if it is declared, is among the rows' options, or was given a word."""
    in_pool = {row.outputs[0] for _, row in pool}
    offered = {*(option for _, row in pool for option in row.options), *map(as_label, worded)}
    found = in_pool | offered.intersection(row.outputs[0] for _, row in others)
    labels = tuple(dict.fromkeys(map(as_label, declared))) or tuple(sorted(found))
    if len(labels) == 1:
        raise BbtIptError(f"{name} has only the label {listed(labels)}. Add rows of at least one other.")
    if len(labels) > MOST_LABELS:
        raise BbtIptError(
            f"{name} has {len(labels):,} labels, over the limit of {MOST_LABELS}. "
            "Check --label-column, or use --kind generation."
        )
    for where, row in pool + others:
        if row.outputs[0] not in labels:
            among = "listed in task.toml" if declared else "among the training rows'"
            raise BbtIptError(
                f"{where} has the label {listed(row.outputs[:1])}, which is not {among} "
                f"({listed(labels)}). Correct it, or add it there."
            )
    unseen = [label for label in labels if label not in in_pool]
    if unseen:
        log.warning("%s has no training row for %s, which will seldom be predicted.", name, listed(unseen))
    return labels


def check_words(name: str, labels: Sequence[str], given: Mapping[Any, Any]) -> dict[str, str]:
    words = {_label_named(label, labels): as_label(word) for label, word in given.items()}
    unknown = [label for label in words if label not in labels]
    if unknown:
        raise BbtIptError(f"--label-words names {listed(unknown)}, but the labels are {listed(labels) or 'none'}.")
    spoken = [words.get(label, label) for label in labels]
    if len(set(spoken)) < len(spoken) or not all(spoken):
        raise BbtIptError(f"--label-words leaves the words {listed(spoken)}. Give each label its own.")
    mute = [word for word in spoken if re.fullmatch(r"(label|class|cat|c)?[\W\d_]*|[a-z]", word, re.I)]
    if mute:
        advice = f"Give them words, as in --label-words '{mute[0]}=refund,...'."
        log.warning("The labels %s of %s tell the model nothing. %s", listed(mute), name, advice)
    return words


def _label_named(key: object, labels: Sequence[str]) -> str:
    """In a file, True and 1.0 stay as typed."""
    return str(key) if str(key) in labels else as_label(key)


def as_labels(rows: Located) -> Located:
    return [(where, row._replace(outputs=tuple(dict.fromkeys(map(as_label, row.outputs))))) for where, row in rows]


def by_majority(name: str, rows: Located) -> Located:
    """A repeated row counts once. So where repeats disagree, the commonest answer stands for all."""
    votes: dict[Row, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for _, row in rows:
        votes[row._replace(outputs=())][row.outputs] += 1
    disputed = {asked: max(counts.values()) for asked, counts in votes.items() if len(counts) > 1}
    if not disputed:
        return rows
    outvoted = {
        asked._replace(outputs=answer)
        for asked, most in disputed.items()
        for answer, n in votes[asked].items()
        if n < most
    }
    kept = [(where, row) for where, row in rows if row not in outvoted]
    log.warning(
        "%d texts of %s have conflicting labels, such as %s. The commonest counts, and %d outvoted rows are left out.",
        *(len(disputed), name, listed([next(iter(disputed)).text]), len(rows) - len(kept)),
    )
    return kept
