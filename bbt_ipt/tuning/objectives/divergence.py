"""How far a candidate is from the model under a system prompt."""

from dataclasses import dataclass

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.objectives.likelihood import CrossEntropy

_SOLVED_NATS = 0.002


def divergences(backend: Backend, candidate: Adaptation, rows: FramedRows) -> np.ndarray:
    """For each row, the mean KL(teacher, candidate) over the tokens of the teacher's answer."""
    return -backend.log_probs(candidate, rows.inputs)[0, :, 0].astype(float)


def share_recovered(tuned: np.ndarray, untuned: np.ndarray) -> float:
    """From 0 to 100. A prompt that has no effect leaves nothing to recover."""
    return float(np.clip(100 * (1 - tuned.sum() / untuned.sum()), 0, 100)) if untuned.sum() > 0 else 0.0


@dataclass(frozen=True, kw_only=True)
class Divergence(CrossEntropy):
    """Rows that have a teacher's prompt are scored against that teacher, so the loss is the KL divergence."""

    untuned: Backend
    """A method that changes weights scores its candidates on another."""

    def dev_score(self, backend: Backend, candidate: Adaptation, rows: FramedRows) -> float:
        before = divergences(self.untuned, Prompts.none(self.untuned.info.hidden_size), rows)
        return share_recovered(divergences(backend, candidate, rows), before)

    def is_solved(self, lowest_loss: float) -> bool:
        return lowest_loss < _SOLVED_NATS
