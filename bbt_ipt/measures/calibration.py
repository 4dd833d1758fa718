"""A bias for each label and one temperature, fitted on the training rows' scores."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from bbt_ipt.measures.losses import cross_entropy

# Weak pulls towards "no change", each worth a fraction of one row, keep a separable fit finite.
_BIAS_PULL = 0.01
_TEMPERATURE_PULL = 0.5


@dataclass(frozen=True)
class Calibration:
    temperature: float
    bias: tuple[float, ...]

    def apply(self, scores: np.ndarray) -> np.ndarray:
        return scores / self.temperature + np.array(self.bias)

    @classmethod
    def fit(cls, scores: np.ndarray, targets: np.ndarray) -> "Calibration":
        # Centred scores decouple the two parts: the bias no longer has to follow the temperature.
        centre = scores.mean(0, dtype=float)
        centred = scores - centre

        def objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            log_scale = parameters[0]
            bias = parameters[1:]
            scaled = centred * np.exp(log_scale)
            loss, slope = cross_entropy(scaled + bias, targets)
            pull = np.append(_TEMPERATURE_PULL * log_scale, _BIAS_PULL * bias) / len(targets)
            gradient = np.append((slope * scaled).sum(), slope.sum(0))
            return float(loss + pull @ parameters / 2), gradient + pull

        fitted = minimize(objective, np.zeros(1 + len(centre)), jac=True, method="L-BFGS-B").x
        scale = float(np.exp(fitted[0]))
        return cls(1 / scale, tuple((fitted[1:] - scale * centre).tolist()))


def confidence_quantiles(logits: np.ndarray) -> list[float]:
    """Each percentile of the likeliest answer's probability, or none without rows."""
    return np.quantile(softmax(logits, -1).max(-1), np.linspace(0, 1, 101)).tolist() if len(logits) else []
