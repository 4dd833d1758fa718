"""The task's metric, or the user's own, as a loss."""

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.measures import metrics
from bbt_ipt.measures.losses import without_bias
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.objectives.base import Values
from bbt_ipt.tuning.objectives.likelihood import CrossEntropy
from bbt_ipt.tuning.predictors import generate


class MetricObjective(CrossEntropy):
    """Where answers are chosen, the detail is still their log-probabilities, whose cross-entropy is smooth."""

    has_prior = False

    def evaluate(self, backend: Backend, candidates: Adaptation, rows: FramedRows) -> Values:
        if rows.framing.kind == "generation":
            made = generate(backend, candidates, rows)
            texts = [[answer.text for answer in answers] for answers in made]
            losses = np.array([self._loss(predictions, rows) for predictions in texts])
            if self.user_metric or self.metric not in metrics.BY_ROW:
                return Values(losses)
            by_row = [
                [[-self._loss([text], rows.take([n]))] for n, text in enumerate(predictions)] for predictions in texts
            ]
            return Values(losses, np.array(by_row))
        smooth, log_probs = super().evaluate(backend, candidates, rows)
        assert log_probs is not None
        losses = np.array([self._loss(rows.choose(logits), rows) for logits in without_bias(log_probs, self.centring)])
        return Values(np.where(np.isfinite(smooth), losses, np.inf), log_probs)

    def dev_loss(self, backend: Backend, candidate: Adaptation, rows: FramedRows, logits: np.ndarray | None) -> float:
        return (
            super().dev_loss(backend, candidate, rows, None)
            if logits is None
            else self._loss(rows.choose(logits), rows)
        )

    def _loss(self, predictions: list[str], rows: FramedRows) -> float:
        score = self.score(predictions, rows)
        return 1 - score / 100 if self.user_metric is None else -score
