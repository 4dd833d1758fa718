"""Scores prompts on a task's rows, and counts what that costs."""

import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from bbt_ipt import metrics
from bbt_ipt.calibration import Calibration
from bbt_ipt.errors import BbtIptError
from bbt_ipt.losses import LOSSES, Loss, centred, without_bias
from bbt_ipt.protocols import Backend
from bbt_ipt.records import Cost, Example, Inputs
from bbt_ipt.selection import Check, dev_loss
from bbt_ipt.tasks.task import Part

NOT_FINITE = "The loss is not finite. Check the model's weights, or try --dtype float32."


@dataclass
class Meter:
    """A run's cost so far. A resumed run credits it with the time that was spent before."""

    cost: Cost = field(default_factory=Cost)
    _started: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def credit(self, seconds: float) -> None:
        self._started -= seconds

    def spent(self) -> dict[str, float]:
        counts = ("evaluations", "forward_examples", "backward_examples")
        return {name: getattr(self.cost, name) for name in counts} | {"seconds": round(self.seconds, 2)}


def generate(backend: Backend, prompt: Tensor, part: Part) -> list[str]:
    framing = part.framing
    blind = Inputs(framing.kind, framing.template, framing.max_tokens, tuple(Example(r.text) for r in part.rows))
    return backend.generate(prompt, blind, framing.max_new_tokens)


def calibrated(scores: np.ndarray, calibration: dict[str, Any] | None) -> np.ndarray:
    return Calibration(**calibration).apply(scores) if calibration else scores


@dataclass
class Evaluator:
    backend: Backend
    train: Part
    dev: Part
    metric: str
    loss_name: str = "cross-entropy"
    """A name in LOSSES, or "metric"."""
    calibrate: bool = False
    meter: Meter = field(default_factory=Meter)
    score_function: metrics.Metric | None = None
    """The user's own measure. It stands in for the metric on train and dev rows."""
    centring: float = 0.0
    """The share of each label's bias that the training loss overlooks."""
    lowest_train_loss: float = math.inf

    @property
    def smooth_loss(self) -> Loss:
        return centred(self._plain_loss, self.centring)

    @property
    def _plain_loss(self) -> Loss:
        return LOSSES.get(self.loss_name, LOSSES["cross-entropy"])

    def evaluate(self, prompts: Tensor, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Losses [K] and scores [K, N, C] on the training shots, or on some of them."""
        part = self.train if rows is None else self.train.take(rows)
        self.meter.cost.evaluations += len(prompts)
        self.meter.cost.forward_examples += len(prompts) * len(part)
        if self.loss_name == "metric" and part.framing.kind == "generation":
            texts = [generate(self.backend, prompt, part) for prompt in prompts]
            losses = np.array([self._metric_loss(made, part) for made in texts])
            scores = np.broadcast_to(-losses[:, None, None], (len(prompts), len(part), 1))
        else:
            scores = self.backend.score(prompts, part.inputs).astype(float)
            losses = self._losses(scores, part)
        losses = np.where(np.isfinite(losses), losses, np.inf)
        if np.isinf(losses).all():
            raise BbtIptError(NOT_FINITE)
        if rows is None:
            self.lowest_train_loss = min(self.lowest_train_loss, float(losses.min()))
        return losses, scores

    def check(self, prompt: Tensor, evaluated: tuple[float, np.ndarray] | None = None) -> Check:
        """Judges a prompt on dev. `evaluated` is its loss and scores on all the training shots."""
        train_loss, train_scores = evaluated or (None, None)
        calibration = None
        if self.calibrate and train_scores is not None:
            calibration = asdict(Calibration.fit(train_scores, self.train.targets))
        self.meter.cost.dev_evaluations += 1
        self.meter.cost.forward_examples += len(self.dev)
        scores = self.backend.score(prompt[None], self.dev.inputs)[0].astype(float)
        scores = without_bias(scores) if self.centring and not calibration else calibrated(scores, calibration)
        loss = dev_loss(self._plain_loss, scores, self.dev.targets)
        if not math.isfinite(loss):
            raise BbtIptError(NOT_FINITE)
        if self.dev.framing.kind == "generation":
            self.meter.cost.forward_examples += len(self.dev)
            predictions = generate(self.backend, prompt, self.dev)
        else:
            predictions = self.dev.framing.choose(self.dev.rows, scores)
        score = self._measure(predictions, self.dev)
        if self.loss_name == "metric":
            loss = self._metric_loss(predictions, self.dev)
        return Check(loss, score, train_loss, calibration, self.meter.spent())

    def evaluate_and_check(self, prompt: Tensor) -> Check:
        losses, scores = self.evaluate(prompt[None])
        return self.check(prompt, (float(losses[0]), scores[0]))

    def _losses(self, scores: np.ndarray, part: Part) -> np.ndarray:
        smooth = self.smooth_loss(scores, part.targets)[0]
        if self.loss_name != "metric":
            return smooth
        centred_scores = without_bias(scores, self.centring)
        losses = [self._metric_loss(part.framing.choose(part.rows, own), part) for own in centred_scores]
        return np.where(np.isfinite(smooth), losses, np.inf)

    def _measure(self, predictions: list[str], part: Part) -> float:
        if self.score_function is None:
            return metrics.measure(self.metric, predictions, part.accepted)
        score = float(self.score_function(predictions, part.accepted))
        if not math.isfinite(score):
            raise BbtIptError(f"The score function returned {score}. It must return a finite number.")
        return score

    def _metric_loss(self, predictions: list[str], part: Part) -> float:
        score = self._measure(predictions, part)
        return 1 - score / 100 if self.score_function is None else -score
