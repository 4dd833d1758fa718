"""Multinomial logistic regression on weighed blocks of features, with each row's logits from folds that lack it."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from bbt_ipt.measures.losses import cross_entropy

_STRENGTH = 40.0
_FOLDS = 4
_MOST_ITERATIONS = 300
_ROWS_THAT_WEIGH = 2400
_SHARPNESSES = np.geomspace(0.25, 4, 17)


class Logistic(NamedTuple):
    bias: np.ndarray
    weights: list[np.ndarray]
    """[features, C] for each block."""
    left_out: np.ndarray


def classify(
    blocks: Sequence[np.ndarray], weighings: Sequence[np.ndarray], targets: np.ndarray, labels: int
) -> Logistic:
    """A weighing has each block's share of the prior variance. The one that best predicts left-out rows is taken."""

    def joined(shares: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        scaled = [share**0.5 * block[rows] for share, block in zip(shares, blocks, strict=True)]
        return np.hstack([*scaled, np.ones((len(scaled[0]), 1))], dtype=np.float32)

    def loss(shares: np.ndarray) -> float:
        some = np.random.default_rng(0).permutation(len(targets))[:_ROWS_THAT_WEIGH]
        logits = _left_out(joined(shares, some), targets[some], labels)
        return min(float(cross_entropy(sharpness * logits, targets[some])[0]) for sharpness in _SHARPNESSES)

    with warnings.catch_warnings(action="ignore"):  # scikit-learn takes few rows for each label as a sign of regression
        shares = min(weighings, key=loss) if len(weighings) > 1 else weighings[0]
        features = joined(shares, slice(None))
        fitted = _fit(features, targets, labels)
        left_out = _left_out(features, targets, labels)
    *weights, bias = np.split(fitted, np.cumsum([block.shape[1] for block in blocks]))
    return Logistic(bias[0], [share**0.5 * weight for share, weight in zip(shares, weights, strict=True)], left_out)


def _left_out(features: np.ndarray, targets: np.ndarray, labels: int) -> np.ndarray:
    folds = np.argsort(np.argsort(targets, kind="stable")) % _FOLDS  # each label is spread over them
    logits = np.zeros((len(targets), labels))

    def predict(fold: int) -> None:
        in_fold = folds == fold
        logits[in_fold] = features[in_fold] @ _fit(features[~in_fold], targets[~in_fold], labels)

    with ThreadPoolExecutor(os.cpu_count()) as pool:  # a run holds numpy to one thread
        list(pool.map(predict, range(_FOLDS)))
    return logits


def _fit(features: np.ndarray, targets: np.ndarray, labels: int) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression

    # A row of zeros moves no weight, and with one for each label none can be missing from a fold.
    padded = np.vstack([features, np.zeros((labels, features.shape[1]), features.dtype)])
    model = LogisticRegression(C=_STRENGTH, fit_intercept=False, max_iter=_MOST_ITERATIONS)
    return model.fit(padded, np.append(targets, np.arange(labels))).coef_.T.astype(float)
