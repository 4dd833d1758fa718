"""Evaluates candidates on a task's rows, checks them on dev, and counts what that costs."""

import math
from dataclasses import dataclass, field

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.meter import Meter
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.measures.losses import without_bias
from bbt_ipt.measures.selection import DevCheck
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.objectives.base import Objective, Values

_EXACT_METRICS = ("exact_match", "json_match")
_FEWEST_ROWS_TO_GUARD = 16
NOT_FINITE = "The loss is not finite. Check the model's weights, or try --dtype float32."


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    backend: Backend
    objective: Objective
    train: FramedRows
    dev: FramedRows
    calibrate: bool = False
    meter: Meter = field(default_factory=Meter)
    more_train: FramedRows | None = None
    """All the training rows, if there are too many to judge a point on. `train` is then a sample of them."""

    @property
    def all_train(self) -> FramedRows:
        return self.more_train or self.train

    def evaluate(self, candidates: Adaptation, rows: FramedRows, evaluations: int | None = None) -> Values:
        """On the training rows, or on some of them. By default each candidate counts as one evaluation."""
        self.count(candidates, rows, evaluations)
        losses, detail = self.objective.evaluate(self.backend, candidates, rows)
        if not np.isfinite(losses).any():
            raise BbtIptError(NOT_FINITE)
        return Values(np.where(np.isfinite(losses), losses, np.inf), detail)

    def count(self, candidates: Adaptation, rows: FramedRows, evaluations: int | None = None) -> None:
        passes = len(candidates) * len(rows)
        self.meter.charge(
            evaluations=len(candidates) if evaluations is None else evaluations,
            forward=passes,
            answers=passes if self.objective.counts_answers else 0,
        )

    def check(self, candidate: Adaptation, on_train: Values | None = None) -> DevCheck:
        """Judges a candidate on dev. It is calibrated only if it has been evaluated `on_train`."""
        self.meter.charge(dev_evaluations=1, forward=len(self.dev))
        calibration = self._calibration(candidate, on_train)
        logits = None
        if self.dev.framing.kind == "generation":
            self.meter.charge(forward=len(self.dev))
            score = self.objective.dev_score(self.backend, candidate, self.dev)
        else:
            log_probs = self.backend.log_probs(candidate, self.dev.inputs)[0].astype(float)
            centring = float(bool(self.objective.centring))
            logits = calibration.apply(log_probs) if calibration else without_bias(log_probs, centring)
            score = self.objective.score(self.dev.choose(logits), self.dev)
        loss = self.objective.dev_loss(self.backend, candidate, self.dev, logits)
        if not math.isfinite(loss):
            raise BbtIptError(NOT_FINITE)
        train_loss = float(on_train.losses[0]) if on_train else None
        return DevCheck(loss, score, train_loss, calibration, self.meter.spent(), score_guards=self._score_guards)

    @property
    def _score_guards(self) -> bool:
        """Likelier tokens can go with fewer right answers. It takes an exact score on many rows to show that."""
        if self.dev.framing.kind != "generation":
            return True
        return self.objective.metric in _EXACT_METRICS and len(self.dev) >= _FEWEST_ROWS_TO_GUARD

    def evaluate_and_check(self, candidate: Adaptation) -> DevCheck:
        return self.check(candidate, self.evaluate(candidate, self.train))

    def _calibration(self, candidate: Adaptation, on_train: Values | None) -> Calibration | None:
        if not (self.calibrate and on_train):
            return None
        log_probs = on_train.detail if self.objective.detail_is_log_probs else None
        log_probs = self.backend.log_probs(candidate, self.train.inputs) if log_probs is None else log_probs
        return Calibration.fit(log_probs[0].astype(float), self.train.targets)
