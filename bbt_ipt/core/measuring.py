"""What a backend can be asked to measure from some rows. Each gives the directions of a LoRA."""

from dataclasses import dataclass
from typing import Literal

from bbt_ipt.core.records import Example


@dataclass(frozen=True)
class FromContext:
    """The model is made to read each row as it does when more stands in front: demonstrations, a wish, or a prompt."""

    teacher: tuple[Example, ...]
    """The same rows, with that context."""
    most_rank: int = 32
    is_reworded: bool = False
    """Whether other words stand between the teacher's question and its answer than between the student's."""
    kind: Literal["context"] = "context"


@dataclass(frozen=True)
class FromErrors:
    """The rows' answers are made likelier."""

    originals: tuple[Example, ...] = ()
    """Where the answers are the model's own, rewritten: the rows before that. The words that stayed keep their odds."""
    kind: Literal["errors"] = "errors"


@dataclass(frozen=True)
class FromContrast:
    """The words that tell the rows' answers from worse ones are made likelier, and the other side's less likely."""

    worse: tuple[Example, ...]
    kind: Literal["contrast"] = "contrast"


@dataclass(frozen=True)
class AtRandom:
    """Only the scale comes from the rows."""

    seed: int
    kind: Literal["random"] = "random"


Measurement = FromContext | FromErrors | FromContrast | AtRandom
