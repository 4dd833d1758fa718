"""Bayesian linear regression on several blocks of features, each weighed by the marginal likelihood.

The targets are `slope * offsets + sum(block @ weights) + noise`, with a Gaussian prior on each block's weights. That is
a Gaussian process with one linear kernel a block (Rasmussen and Williams 2006, sections 2.1 and 5.4). All is computed
in the span of the features, so time and memory are linear in the rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.optimize import minimize

_LOG_BOUNDS = (-9.0, 7.0)


class Prior(NamedTuple):
    """Log-normal, around these values. They are for targets of unit variance."""

    block: float = 0.5
    noise: float = 0.3
    width: float = 1.5
    slope: float = 0.3
    """Its prior is Gaussian, cut off at zero."""
    slope_width: float = 0.3


class Regression(NamedTuple):
    slope: float
    weights: list[np.ndarray]
    """[features, C] for each block."""
    left_out: np.ndarray
    """[N, C]: each row's prediction by all the other rows."""
    shares: list[float]
    """Each block's prior variance."""


def regress(blocks: Sequence[np.ndarray], offsets: np.ndarray, targets: np.ndarray, prior: Prior) -> Regression:
    """Every array has a row for each example, and is centred over them. The targets' rows sum to zero."""
    rows = len(targets)
    outputs = targets.shape[1] - 1
    span, triangle = linalg.qr(np.hstack([*blocks, np.zeros((rows, 1))]), mode="economic", overwrite_a=True)
    parts = np.split(triangle, np.cumsum([block.shape[1] for block in blocks]), axis=1)[:-1]
    kernels = np.array([*(part @ part.T for part in parts), np.eye(len(triangle))])
    inside = [span.T @ side for side in (targets, offsets)]
    outside = [side - span @ within for side, within in zip((targets, offsets), inside, strict=True)]
    yy, ys, ss = (np.vdot(outside[a], outside[b]) for a, b in ((0, 0), (0, 1), (1, 1)))
    beyond = rows - 1 - len(triangle)  # directions that hold noise alone; centring took one
    centre = np.log([*[prior.block] * len(blocks), prior.noise])

    def solve(logs: np.ndarray) -> tuple[np.ndarray, float, float]:
        factor = linalg.cholesky(np.tensordot(np.exp(logs), kernels, 1), lower=True)
        inverse = linalg.cho_solve((factor, True), kernels[-1])
        noise = np.exp(logs[-1])
        pulled = inverse @ inside[1]
        firmness = prior.slope_width**-2
        along = np.vdot(pulled, inside[0]) + ys / noise + firmness * prior.slope
        slope = max(0.0, along / (np.vdot(pulled, inside[1]) + ss / noise + firmness))
        return inverse, slope, 2 * np.log(factor.diagonal()).sum()

    def surprise(logs: np.ndarray) -> tuple[float, np.ndarray]:
        """Twice the negative log posterior, for each target, and its gradient."""
        inverse, slope, log_determinant = solve(logs)
        residual = inside[0] - slope * inside[1]
        rest = (yy - 2 * slope * ys + slope**2 * ss) / np.exp(logs[-1])
        pulled = inverse @ residual
        distance = (logs - centre) / prior.width
        value = np.vdot(pulled, residual) + rest + outputs * (log_determinant + beyond * logs[-1])
        value += distance @ distance + ((slope - prior.slope) / prior.slope_width) ** 2
        gradient = np.exp(logs) * np.tensordot(kernels, outputs * inverse - pulled @ pulled.T, 2)
        gradient[-1] += outputs * beyond - rest
        return value / targets.size, (gradient + 2 * distance / prior.width) / targets.size

    options = {"maxfun": 60, "ftol": 1e-7, "gtol": 1e-6}
    logs = minimize(
        surprise, centre, jac=True, method="L-BFGS-B", bounds=[_LOG_BOUNDS] * len(centre), options=options
    ).x
    (inverse, slope, _), (*shares, noise) = solve(logs), np.exp(logs).tolist()
    pulled = inverse @ (inside[0] - slope * inside[1])
    weights = [share * part.T @ pulled for share, part in zip(shares, parts, strict=True)]
    fitted = slope * offsets + sum(block @ weight for block, weight in zip(blocks, weights, strict=True))
    leverage = (span @ (kernels[-1] - noise * inverse) * span).sum(1, keepdims=True) + 1 / rows
    return Regression(slope, weights, targets - (targets - fitted) / (1 - leverage).clip(min=1e-6), shares)
