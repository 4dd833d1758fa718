"""What turns rows into predictions, once tuning is over."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from bbt_ipt import files
from bbt_ipt.errors import BbtIptError
from bbt_ipt.evaluation import calibrated, generate
from bbt_ipt.models.prompted import PromptedModel
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.progress import track
from bbt_ipt.protocols import Backend
from bbt_ipt.tasks.task import Framing, Part, Row

ROWS_AT_ONCE = 256


class Predictor(Protocol):
    calibration: dict[str, Any] | None

    def raw(self, part: Part) -> np.ndarray | list[str]:
        """Scores [N, C] before calibration, or generated texts."""


@dataclass
class PromptPredictor:
    backend: Backend
    prompt: torch.Tensor
    calibration: dict[str, Any] | None = None

    def raw(self, part: Part) -> np.ndarray | list[str]:
        if part.framing.kind == "generation":
            return generate(self.backend, self.prompt, part)
        scores = self.backend.score(self.prompt[None], part.inputs)[0].astype(float)
        if np.isnan(scores).any():
            raise BbtIptError("The model's scores are not finite. Check its weights, or try --dtype float32.")
        return scores


@dataclass
class ProbePredictor:
    encoder: SentenceEncoder
    weights: files.Arrays
    calibration: dict[str, Any] | None = None

    def raw(self, part: Part) -> np.ndarray:
        return self.scores(self.encoder.embed([row.text for row in part.rows]))

    def scores(self, embeddings: np.ndarray) -> np.ndarray:
        return embeddings @ self.weights["coefficients"].T + self.weights["intercepts"]


def decide(part: Part, raw: np.ndarray | list[str], calibration: dict[str, Any] | None) -> list[str]:
    return raw if isinstance(raw, list) else part.framing.choose(part.rows, calibrated(raw, calibration))


def predict_both_ways(
    predictor: Predictor, framing: Framing, rows: Sequence[Row], description: str
) -> tuple[list[str], list[str]]:
    """The predictions, and those that the same scores give without calibration."""
    final: list[str] = []
    plain: list[str] = []
    with track(description, len(rows)) as update:
        for start in range(0, len(rows), ROWS_AT_ONCE):
            part = Part(framing, tuple(rows[start : start + ROWS_AT_ONCE]))
            raw = predictor.raw(part)
            final += decide(part, raw, predictor.calibration)
            plain += decide(part, raw, None)
            update(len(final), "")
    return final, plain


def private_copy(model: PromptedModel) -> PromptedModel:
    """A float32 copy whose weights may change; the shared model's never do."""
    twin = copy.deepcopy(model.model).float().eval()
    return PromptedModel(twin, model.encoder.tokenizer, model.info.family, model.info.name)
