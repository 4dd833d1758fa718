"""Logistic regression on sentence embeddings."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Probe:
    coefficients: np.ndarray
    intercepts: np.ndarray

    def apply(self, embeddings: np.ndarray) -> np.ndarray:
        return embeddings @ self.coefficients.T + self.intercepts

    @classmethod
    def fit(cls, embeddings: np.ndarray, targets: np.ndarray, *, labels: int, strength: float) -> "Probe":
        from sklearn.linear_model import LogisticRegression

        fitted = LogisticRegression(C=strength, max_iter=2000).fit(embeddings, targets)
        coefficients = np.zeros((labels, embeddings.shape[1]))
        intercepts = np.full(labels, -1e9)
        intercepts[fitted.classes_] = 0
        rows = fitted.classes_[-len(fitted.coef_) :]  # of two classes, scikit-learn fits only the second
        coefficients[rows], intercepts[rows] = fitted.coef_, fitted.intercept_
        return cls(coefficients, intercepts)
