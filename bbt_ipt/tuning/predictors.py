"""What turns rows into predictions, once tuning is over."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Decoding, Generated
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.tasks.task import FramedRows

ROWS_AT_ONCE = 256
NOT_FINITE_OUTPUTS = "The model's outputs are not finite. Check its weights, or try --dtype float32."


def generate(
    backend: Backend, candidates: Adaptation, rows: FramedRows, temperature: float = 0.0, seed: int = 0
) -> list[list[Generated]]:
    """The model is not shown the references."""
    blind = rows.framing.inputs(tuple(row.example() for row in rows.rows))
    return backend.generate(candidates, blind, Decoding(rows.framing.max_new_tokens, temperature, seed))


class Answers(NamedTuple):
    predictions: list[str]
    logits: np.ndarray
    """[N, C], where C is 0 for generation."""
    uncalibrated: list[str]
    """The predictions without a head."""
    generated: Sequence[Generated] = ()

    @classmethod
    def of_generated(cls, answers: Sequence[Generated]) -> "Answers":
        texts = [answer.text for answer in answers]
        return cls(texts, np.zeros((len(texts), 0)), texts, answers)

    @classmethod
    def of(cls, rows: FramedRows, logits: np.ndarray, log_probs: np.ndarray) -> "Answers":
        return cls(rows.choose(logits), logits, rows.choose(log_probs))


class Predictor(Protocol):
    def __call__(self, rows: FramedRows, /) -> Answers: ...


@dataclass(frozen=True)
class ModelPredictor:
    """A language model's own answers."""

    backend: Backend
    adaptation: Adaptation
    calibration: Calibration | None = None

    def __call__(self, rows: FramedRows) -> Answers:
        if rows.framing.kind == "generation":
            return Answers.of_generated(generate(self.backend, self.adaptation, rows)[0])
        log_probs = self.backend.log_probs(self.adaptation, rows.inputs)[0].astype(float)
        if np.isnan(log_probs).any():
            raise BbtIptError(NOT_FINITE_OUTPUTS)
        return Answers.of(rows, self.calibration.apply(log_probs) if self.calibration else log_probs, log_probs)
