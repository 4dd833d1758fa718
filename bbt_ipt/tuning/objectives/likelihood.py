"""Smooth losses of the answers' log-probabilities. Search and backprop both minimize these."""

from typing import ClassVar

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.measures import losses, selection
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.objectives.base import Objective, Values


class CrossEntropy(Objective):
    detail_is_log_probs = True
    loss: ClassVar = staticmethod(losses.cross_entropy)

    def evaluate(self, backend: Backend, candidates: Adaptation, rows: FramedRows) -> Values:
        log_probs = backend.log_probs(candidates, rows.inputs).astype(float)
        return Values(self.loss_of_detail(log_probs, rows.targets)[0], log_probs)

    def loss_of_detail(self, detail: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return losses.centred(self.loss, self.centring)(detail, targets)

    def dev_loss(self, backend: Backend, candidate: Adaptation, rows: FramedRows, logits: np.ndarray | None) -> float:
        if logits is None:
            return super().dev_loss(backend, candidate, rows, logits)
        return selection.dev_loss(self.loss, logits, rows.targets)


class Hinge(CrossEntropy):
    loss = staticmethod(losses.hinge)
