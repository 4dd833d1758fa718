"""What turns rows into predictions, once tuning is over."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.evaluation import generate

ROWS_AT_ONCE = 256
NOT_FINITE_SCORES = "The model's scores are not finite. Check its weights, or try --dtype float32."


class Answers(NamedTuple):
    predictions: list[str]
    logits: np.ndarray
    """[N, C], where C is 0 for generation."""
    uncalibrated: list[str]
    """The predictions without a head."""

    @classmethod
    def of(cls, rows: FramedRows, logits: np.ndarray, scores: np.ndarray) -> "Answers":
        return cls(rows.choose(logits), logits, rows.choose(scores))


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
            texts = generate(self.backend, self.adaptation, rows)
            return Answers(texts, np.zeros((len(texts), 0)), texts)
        scores = self.backend.score(self.adaptation, rows.inputs)[0].astype(float)
        if np.isnan(scores).any():
            raise BbtIptError(NOT_FINITE_SCORES)
        return Answers.of(rows, self.calibration.apply(scores) if self.calibration else scores, scores)
