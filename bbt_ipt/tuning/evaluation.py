"""Scores candidates on a task's rows, and counts what that costs."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.records import Example
from bbt_ipt.measures import metrics
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.measures.losses import LOSSES, Loss, centred, without_bias
from bbt_ipt.measures.selection import DevCheck, dev_loss
from bbt_ipt.tasks.task import FramedRows

NOT_FINITE = "The loss is not finite. Check the model's weights, or try --dtype float32."


def generate(backend: Backend, candidate: Adaptation, rows: FramedRows) -> list[str]:
    framing = rows.framing
    blind = framing.inputs(tuple(Example(r.text) for r in rows.rows))
    return backend.generate(candidate, blind, framing.max_new_tokens)


class OnTrain(NamedTuple):
    """One candidate on all the training shots."""

    loss: float
    scores: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    backend: Backend
    train: FramedRows
    dev: FramedRows
    metric: str
    loss_name: str = "cross-entropy"
    """A name in LOSSES, or "metric"."""
    calibrate: bool = False
    meter: Meter = field(default_factory=Meter)
    score_function: metrics.Metric | None = None
    """The user's own measure. It stands in for the metric on train and dev rows."""
    centring: float = 0.0
    """The share of each label's bias that the training loss overlooks."""
    more_train: FramedRows | None = None
    """All the training rows, if there are too many to judge a point on. `train` is then a sample of them."""

    @property
    def all_train(self) -> FramedRows:
        return self.more_train or self.train

    @property
    def smooth_loss(self) -> Loss:
        return centred(self._plain_loss, self.centring)

    @property
    def _plain_loss(self) -> Loss:
        return LOSSES.get(self.loss_name, LOSSES["cross-entropy"])

    def evaluate(self, candidates: Adaptation, rows: FramedRows) -> tuple[np.ndarray, np.ndarray]:
        """Losses [K] and scores [K, N, C] on the training shots, or on some of them."""
        if self.loss_name == "metric" and rows.framing.kind == "generation":
            self._count(candidates, rows)
            texts = [generate(self.backend, candidate, rows) for candidate in candidates.split(len(candidates))]
            losses = np.array([self._metric_loss(made, rows) for made in texts])
            scores = np.broadcast_to(-losses[:, None, None], (len(candidates), len(rows), 1))
        else:
            scores = self.scores(candidates, rows)
            losses = self._losses(scores, rows)
        losses = np.where(np.isfinite(losses), losses, np.inf)
        if np.isinf(losses).all():
            raise BbtIptError(NOT_FINITE)
        return losses, scores

    def scores(self, candidates: Adaptation, rows: FramedRows) -> np.ndarray:
        self._count(candidates, rows)
        return self.backend.score(candidates, rows.inputs).astype(float)

    def _count(self, candidates: Adaptation, rows: FramedRows) -> None:
        self.meter.cost.evaluations += len(candidates)
        self.meter.cost.forward_examples += len(candidates) * len(rows)

    def on_train(self, candidate: Adaptation) -> OnTrain:
        losses, scores = self.evaluate(candidate, self.train)
        return OnTrain(float(losses[0]), scores[0])

    def check(self, candidate: Adaptation, on_train: OnTrain | None = None) -> DevCheck:
        """Judges a candidate on dev. It can be calibrated only if it has been evaluated `on_train`."""
        calibration = Calibration.fit(on_train.scores, self.train.targets) if self.calibrate and on_train else None
        self.meter.cost.dev_evaluations += 1
        self.meter.cost.forward_examples += len(self.dev)
        scores = self.backend.score(candidate, self.dev.inputs)[0].astype(float)
        scores = calibration.apply(scores) if calibration else without_bias(scores, float(bool(self.centring)))
        loss = dev_loss(self._plain_loss, scores, self.dev.targets)
        if not math.isfinite(loss):
            raise BbtIptError(NOT_FINITE)
        if self.dev.framing.kind == "generation":
            self.meter.cost.forward_examples += len(self.dev)
            predictions = generate(self.backend, candidate, self.dev)
        else:
            predictions = self.dev.choose(scores)
        score = self._measure(predictions, self.dev)
        if self.loss_name == "metric":
            loss = self._metric_loss(predictions, self.dev)
        return DevCheck(loss, score, on_train.loss if on_train else None, calibration, self.meter.spent())

    def evaluate_and_check(self, candidate: Adaptation) -> DevCheck:
        return self.check(candidate, self.on_train(candidate))

    def _losses(self, scores: np.ndarray, rows: FramedRows) -> np.ndarray:
        smooth = self.smooth_loss(scores, rows.targets)[0]
        if self.loss_name != "metric":
            return smooth
        losses = [self._metric_loss(rows.choose(own), rows) for own in without_bias(scores, self.centring)]
        return np.where(np.isfinite(smooth), losses, np.inf)

    def _measure(self, predictions: list[str], rows: FramedRows) -> float:
        if self.score_function is None:
            return metrics.measure(self.metric, predictions, rows.accepted)
        score = float(self.score_function(predictions, rows.accepted))
        if not math.isfinite(score):
            raise BbtIptError(f"The score function returned {score}. It must return a finite number.")
        return score

    def _metric_loss(self, predictions: list[str], rows: FramedRows) -> float:
        score = self._measure(predictions, rows)
        return 1 - score / 100 if self.score_function is None else -score
