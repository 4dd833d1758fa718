"""A task is data: rows, a kind, a metric and, for classification, labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bbt_ipt.files import digest
from bbt_ipt.records import Example, Inputs, Kind

_MOST_NEW_TOKENS = 256


class Row(NamedTuple):
    text: str
    outputs: tuple[str, ...] = ()
    """Accepted answers. The first is the one trained on."""
    options: tuple[str, ...] = ()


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
    source: Mapping[str, Any] | None = None
    """How to read it again, if it came from a file."""


@dataclass(frozen=True)
class Framing:
    """How a task's rows are put to a model. It is saved with every run."""

    kind: Kind
    template: str
    max_tokens: int
    labels: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    """What the model is asked to say for each label."""
    max_new_tokens: int = 0
    text_columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, task: Task, template: str, max_tokens: int) -> "Framing":
        words = tuple(task.label_words.get(label, label) for label in task.labels)
        new_tokens = 0
        if task.kind == "generation":
            # Counted in bytes, because a remote backend's tokenizer is out of reach.
            longest = np.percentile([len(row.outputs[0].encode()) for row in task.pool], 99)
            new_tokens = min(_MOST_NEW_TOKENS, int(longest) // 2 + 8)
        return cls(task.kind, template, max_tokens, task.labels, words, new_tokens, task.text_columns)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Framing":
        fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in saved.items()}
        return cls(**fields)

    def candidates(self, row: Row) -> tuple[str, ...]:
        """A row's possible predictions, in the order of its scores."""
        return {"classification": self.labels, "choice": row.options, "generation": row.outputs[:1]}[self.kind]

    def inputs(self, rows: Sequence[Row]) -> Inputs:
        examples = tuple(Example(row.text, self.words or self.candidates(row)) for row in rows)
        return Inputs(self.kind, self.template, self.max_tokens, examples)

    def targets(self, rows: Sequence[Row]) -> np.ndarray:
        return np.array([self.candidates(row).index(row.outputs[0]) for row in rows], dtype=int)

    def choose(self, rows: Sequence[Row], scores: np.ndarray) -> list[str]:
        return [self.candidates(row)[best] for row, best in zip(rows, scores.argmax(-1), strict=True)]


@dataclass(frozen=True)
class Part:
    """Train, dev or test rows, framed."""

    framing: Framing
    rows: tuple[Row, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, numbers: Sequence[int] | np.ndarray) -> "Part":
        return Part(self.framing, tuple(self.rows[number] for number in numbers))

    @cached_property
    def inputs(self) -> Inputs:
        return self.framing.inputs(self.rows)

    @cached_property
    def targets(self) -> np.ndarray:
        return self.framing.targets(self.rows)

    @property
    def accepted(self) -> list[tuple[str, ...]]:
        return [row.outputs for row in self.rows]

    @property
    def digest(self) -> str:
        return digest(self.rows)
