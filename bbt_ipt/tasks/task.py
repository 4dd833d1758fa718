"""A task is data: rows, a kind, a metric and, for classification, labels."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bbt_ipt.core.files import digest
from bbt_ipt.core.records import ChatFrame, Example, Framing, Inputs, Kind, Turn, trimmed

DEFAULT_NEW_TOKENS = 256


class Row(NamedTuple):
    text: str
    outputs: tuple[str, ...] = ()
    """Accepted answers. The first is the one trained on."""
    options: tuple[str, ...] = ()
    """Of a choice row. A classification row has some only where its labels were narrowed to the likeliest."""
    earlier: tuple[Turn, ...] = ()
    """The conversation before the text."""
    columns: str = ""
    """As JSON: what a reward is told of the row."""
    thought: str = ""
    begun: str = ""
    """These two are as in `Example`."""
    also_learned: tuple[tuple[int, str], ...] = ()
    """The earlier turns that are answers to be learned as well: each one's place, and its thought."""
    is_unfinished: bool = False
    teacher_prompt: str = ""
    """These two are as in `Example`."""

    @property
    def prompt(self) -> tuple:
        """All that the model is asked."""
        return self.text, self.earlier, self.options, self.begun

    def example(self, answers: tuple[str, ...] = ()) -> Example:
        if not answers:
            return Example(self.text, (), self.earlier, begun=self.begun)
        return Example(
            self.text, answers, self.earlier, self.thought, self.begun, self.is_unfinished, self.teacher_prompt
        )

    def exchanges(self) -> list["Row"]:
        """A row for each answer that is to be learned, the last one first."""
        before = [
            Row(self.earlier[place - 1][1], (self.earlier[place][1],), (), self.earlier[: place - 1], thought=thought)
            for place, thought in self.also_learned
        ]
        return [self._replace(also_learned=()), *before]

    @property
    def key(self) -> tuple:
        """For digests."""
        return trimmed(self, 3)


def keys(rows: Iterable[Row]) -> list[tuple]:
    return [row.key for row in rows]


@dataclass(frozen=True)
class Task:
    name: str
    kind: Kind
    metric: str
    pool: tuple[Row, ...]
    """The rows that train and dev are drawn from."""
    test: tuple[Row, ...]
    labels: tuple[str, ...] = ()
    label_words: Mapping[str, str] = field(default_factory=dict)
    dev: tuple[Row, ...] = ()
    """Set only where the source fixes the dev rows; `pool` then gives the training rows alone."""
    category: str = ""
    text_columns: tuple[str, ...] = ()
    label_column: str = ""
    is_chat: bool = False
    places: Mapping[Row, str] = field(default_factory=dict)
    """Where each row is in its file, for what is said of a reward."""
    source: dict[str, Any] | None = None
    """How to read it again, if it came from a file."""
    prompt: str = ""
    """A system prompt to bake. The rows are then questions, if there are any."""

    def framing(self, template: str, max_tokens: int, chat_frame: ChatFrame | None = None) -> Framing:
        """The model is shown card_arrival and CardArrival as "card arrival"."""
        typed = [self.label_words.get(label, label) for label in self.labels]
        spoken = [self.label_words.get(label) or _in_words(label) for label in self.labels]
        words = tuple(word if spoken.count(word) == 1 else label for word, label in zip(spoken, typed, strict=True))
        framing = Framing(self.kind, template, max_tokens, self.labels, words, 0, self.text_columns, chat_frame)
        if self.kind != "generation":
            return framing
        exchanges = (exchange for row in self.pool for exchange in row.exchanges())
        multiline = any(not row.outputs or "\n" in row.outputs[0] for row in exchanges)
        return replace(framing, max_new_tokens=DEFAULT_NEW_TOKENS, multiline=multiline)


def _in_words(label: str) -> str:
    parted = re.sub(r"(?<=[^\W\d_][a-z])(?=[A-Z][a-z])|_+", " ", label).strip()
    return parted.lower() if " " not in label and " " in parted else label


@dataclass(frozen=True)
class FramedRows:
    """Train, dev or test rows, with the way that they are put to a model."""

    framing: Framing
    rows: tuple[Row, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, numbers: Sequence[int] | np.ndarray) -> "FramedRows":
        return FramedRows(self.framing, tuple(self.rows[number] for number in numbers))

    def chunks(self, size: int) -> list["FramedRows"]:
        return [FramedRows(self.framing, self.rows[first : first + size]) for first in range(0, len(self), size)]

    def answers(self, row: Row) -> tuple[str, ...]:
        """A row's possible predictions, in the order of its scores."""
        by_kind = {
            "classification": row.options or self.framing.labels,
            "choice": row.options,
            "generation": row.outputs[:1],
        }
        return by_kind[self.framing.kind]

    def choose(self, scores: np.ndarray) -> list[str]:
        return [self.answers(row)[best] for row, best in zip(self.rows, scores.argmax(-1), strict=True)]

    @cached_property
    def inputs(self) -> Inputs:
        framing = self.framing
        word = dict(zip(framing.labels, framing.words, strict=True))

        def spoken(row: Row) -> tuple[str, ...]:
            return tuple(word.get(option, option) for option in row.options) or framing.words or self.answers(row)

        return framing.inputs(tuple(row.example(spoken(row)) for row in self.rows))

    @cached_property
    def targets(self) -> np.ndarray:
        if self.framing.kind == "generation":
            return np.zeros(len(self), int)
        return np.array([self.answers(row).index(row.outputs[0]) for row in self.rows], dtype=int)

    @property
    def texts(self) -> list[str]:
        return [row.text for row in self.rows]

    @property
    def accepted(self) -> list[tuple[str, ...]]:
        return [row.outputs for row in self.rows]

    @property
    def digest(self) -> str:
        return digest(keys(self.rows))
