"""What a method gets, and what it hands back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from bbt_ipt import files
from bbt_ipt.compute import Compute
from bbt_ipt.evaluation import Evaluator
from bbt_ipt.models.prompted import PromptedModel
from bbt_ipt.predictors import Predictor, PromptPredictor
from bbt_ipt.selection import Check, chosen
from bbt_ipt.settings import RunSettings


@dataclass
class Setup:
    settings: RunSettings
    evaluator: Evaluator
    compute: Compute
    model_name: str
    work: Path | None
    """For checkpoints. Without it the run can't be resumed."""

    @property
    def model(self) -> PromptedModel:
        return self.compute.local(self.model_name)

    @property
    def checkpoint(self) -> Path | None:
        return self.work and self.work / "descent" / "state.safetensors"


@dataclass
class Outcome:
    history: list[Check]
    start: Predictor
    result: Predictor
    prompt: Tensor
    weights: files.Arrays = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    """More fields for the run's record."""

    @classmethod
    def of_prompts(cls, setup: Setup, history: list[Check], start: Tensor, prompt: Tensor) -> "Outcome":
        backend, best = setup.evaluator.backend, chosen(history)
        first = PromptPredictor(backend, start, history[0].calibration)
        last = PromptPredictor(backend, prompt, history[best].calibration) if best else first
        return cls(history, first, last, prompt)
