"""Losses on scores [..., N, C], in numpy, each with its gradient with respect to the scores.

Search, the surrogate's model and backprop all use these, so every method minimizes the same thing.
With one candidate (generation) the score is the reference's mean log-probability.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import log_softmax

Loss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""(scores [..., N, C], targets [N]) -> (mean loss [...], gradient [..., N, C])"""

HINGE_MARGIN = 2.0


def _is_target(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.arange(scores.shape[-1]) == targets[:, None]


def cross_entropy(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = len(targets)
    if scores.shape[-1] == 1:
        return -scores.mean((-2, -1)), np.full_like(scores, -1 / rows)
    is_target = _is_target(scores, targets)
    with np.errstate(invalid="ignore"):
        log_probs = log_softmax(scores, axis=-1)
    return -log_probs[..., is_target].mean(-1), (np.exp(log_probs) - is_target) / rows


def hinge(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far each wrong answer is from trailing the right one by the margin, summed."""
    is_target = _is_target(scores, targets)
    with np.errstate(invalid="ignore"):
        shortfall = np.where(is_target, 0, HINGE_MARGIN + scores - scores[..., is_target, None]).clip(min=0)
    active = shortfall > 0
    gradient = (active - is_target * active.sum(-1, keepdims=True)) / len(targets)
    return shortfall.sum(-1).mean(-1), gradient


def without_bias(scores: np.ndarray, share: float = 1.0) -> np.ndarray:
    """Takes that share of each label's mean over the rows out of its scores."""
    return scores - share * scores.mean(-2, keepdims=True) if share and scores.shape[-2] > 1 else scores


def movement(scores: np.ndarray, start: np.ndarray, centring: float) -> float:
    """The root mean square of the changes from `start` that a loss can feel."""
    real = np.isfinite(start)
    moves = np.where(real, np.nan_to_num(scores - np.where(real, start, 0), posinf=0, neginf=0), 0)
    if start.shape[-1] > 1:
        moves -= moves.sum(-1, keepdims=True) / real.sum(-1, keepdims=True)
    return float(np.square(without_bias(moves, centring))[..., real].mean() ** 0.5)


def centred(loss: Loss, share: float = 1.0) -> Loss:
    """The loss on scores without their bias. Calibration will supply that, so tuning needn't spend on it."""

    def centred_loss(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(invalid="ignore"):
            value, slope = loss(without_bias(scores, share), targets)
        return value, without_bias(slope, share)

    return centred_loss
