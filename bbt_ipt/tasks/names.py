"""The names by which columns are known, and the user's say in how a file is read."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bbt_ipt.core.records import Kind

TEXT_NAMES = ("text", "input", "sentence", "review", "message", "comment", "content", "tweet", "question")
CHAT_NAMES = ("messages", "conversations", "conversation", "prompt")
REQUEST_NAMES = ("instruction", "prompt")
ANSWER_NAMES = ("output", "completion", "response", "answer", "target", "chosen")
"""Beside a request, these come before any other name of a label."""
PAIR_NAMES = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text 1", "text 2"),
    ("text_a", "text_b"),
    ("sentence_a", "sentence_b"),
    *(("question", other) for other in ("sentence", "context", "passage")),
)
LABEL_NAMES = (
    *("label", "output", "target", "completion", "labels", "class", "category", "answer", "response", "intent"),
    *("sentiment", "answerKey", "cats"),
)
OPTION_NAMES = ("options", "choices")


@dataclass(frozen=True)
class ReadOptions:
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    label_words: Mapping[str, str] = field(default_factory=dict)
    kind: Kind | None = None
    metric: str | None = None
    encoding: str = "utf-8"
    header: bool = True
    for_reward: bool = False
    """If so, rows need no answers, and keep their other columns."""

    def __post_init__(self) -> None:
        columns = self.text_columns
        object.__setattr__(
            self, "text_columns", (str(columns),) if isinstance(columns, str | int) else tuple(map(str, columns))
        )
        object.__setattr__(self, "label_column", None if self.label_column is None else str(self.label_column))

    def is_known(self, cell: str) -> bool:
        pairs = (name for pair in PAIR_NAMES for name in pair)
        names = (
            *self.text_columns,
            self.label_column or "label",
            *TEXT_NAMES,
            *CHAT_NAMES,
            *REQUEST_NAMES,
            *pairs,
            *LABEL_NAMES,
        )
        return name_key(cell) in map(name_key, names)


def name_key(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def first_column(columns: Sequence[str], names: Sequence[str], taken: Sequence[str | None] = ()) -> str | None:
    by_key = {name_key(column): column for column in reversed(columns)}
    found = (name if name in columns else by_key.get(name_key(name)) for name in names)
    return next((column for column in found if column and column not in taken), None)


def find_label_column(columns: Sequence[str], wanted: ReadOptions) -> str | None:
    if not wanted.label_column and {"accept", "answer"} <= set(columns):  # there, "answer" only says accept or reject
        return "accept"
    of_two = ("2", "1") if not wanted.header and len(columns) == 2 else ()
    return (
        first_column(columns, [wanted.label_column])
        if wanted.label_column
        else first_column(columns, LABEL_NAMES + of_two, wanted.text_columns)
    )
