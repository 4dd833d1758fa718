"""The readout: label probabilities from the label scores, the frozen model's state and a sentence embedding."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, logsumexp

from bbt_ipt.core import files
from bbt_ipt.core.templates import MOST_LISTED_LABELS
from bbt_ipt.heads.evidence import Prior, regress
from bbt_ipt.heads.logistic import classify
from bbt_ipt.measures.losses import cross_entropy

SCORES = "scores"
STATE = "state"
SENTENCE = "sentence"
LIKENESS = "likeness"
CONTRAST = "contrast"
"""Of a text in two parts: the cosine of their embeddings, and the difference."""
Features = Mapping[str, np.ndarray]
"""By those names, each [N, ...]. Any of them may be absent."""

_USUAL_SHARPNESS = 2.0
_SHARPNESS_PULL = 2.0
LEAST_EVIDENCE = 1.5
"""In standard errors: how far mixing the tuned model in must lower the dev rows' loss."""
_TUNED_PULL = 12.0
_MOST_TUNED_WEIGHT = 1.0
_STATE_SHARES = (0.05, 0.2, 0.5, 0.9)


def _level(scores: np.ndarray) -> np.ndarray:
    return scores - scores.mean(-1, keepdims=True)


def _standard(features: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Vectors get unit length, so that their kernel is the cosine."""
    moved = (features - mean) / spread
    return moved / (np.linalg.norm(moved, axis=1, keepdims=True) + 1e-6) if moved.shape[1] > 1 else moved


def _spread(name: str, features: np.ndarray) -> np.ndarray:
    """A state has a few huge coordinates, which would drown the rest. An embedding is made to be used as it is."""
    spread = np.ones(features.shape[1]) if name == SENTENCE else features.std(0)
    return spread + np.median(spread) + 1e-6


@dataclass(frozen=True)
class Readout:
    bias: np.ndarray
    score_weight: float
    means: files.Arrays
    spreads: files.Arrays
    weights: files.Arrays
    tuned_weight: float = 0.0
    """Of the tuned model's logits, which are added to the head's."""
    shortlist: int = 0
    """If not 0, the model scores only this many labels of a row: those that the head finds likeliest."""

    def apply(self, features: Features) -> np.ndarray:
        logits = self.bias + (self.score_weight * _level(features[SCORES]) if self.score_weight else 0)
        for name, weights in self.weights.items():
            logits = logits + _standard(features[name], self.means[name], self.spreads[name]) @ weights
        return np.broadcast_to(logits, (len(next(iter(features.values()))), len(self.bias)))

    @classmethod
    def fit(
        cls,
        features: Features,
        targets: np.ndarray,
        *,
        labels: int,
        prior: Prior | None = None,
        most_regressed: int = MOST_LISTED_LABELS,
    ) -> tuple["Readout", np.ndarray]:
        """The head, and each row's logits from the other rows alone."""
        arrays = {name: np.asarray(values, dtype=float) for name, values in features.items() if name != SCORES}
        means = {n: x.mean(0) for n, x in arrays.items()}
        spreads = {n: _spread(n, x) for n, x in arrays.items()}
        blocks = [_standard(values, means[name], spreads[name]) for name, values in arrays.items()]
        if labels > most_regressed and SCORES not in features:  # under least squares, so many mask one another
            (bias, by_block, left_out), slope = classify(blocks, _weighings(arrays), targets, labels), 0.0
        else:
            scores = _level(features[SCORES].astype(float)) if SCORES in features else np.zeros((len(targets), labels))
            bias, by_block, left_out, slope = _regressed(blocks, scores, targets, prior or Prior())
        sharpness = _sharpness(left_out, targets)
        weights = {name: sharpness * values for name, values in zip(arrays, by_block, strict=True)}
        score_weight = sharpness * slope if SCORES in features else 0.0
        return cls(sharpness * bias, score_weight, means, spreads, weights), sharpness * left_out

    def joined(
        self, left_out: np.ndarray, tuned: np.ndarray, targets: np.ndarray, least_evidence: float = LEAST_EVIDENCE
    ) -> "Readout":
        """Weighs the tuned model on rows that neither was fitted to. The weight is 0 unless they show a real gain."""

        def losses(weight: float) -> np.ndarray:
            return -log_softmax((1 - weight) * left_out + weight * tuned, 1)[np.arange(len(targets)), targets]

        def objective(weight: float) -> float:
            return losses(weight).sum() + _TUNED_PULL * weight**2 / 2

        weight = round(float(minimize_scalar(objective, bounds=(0, _MOST_TUNED_WEIGHT), method="bounded").x), 2)
        gains = losses(0) - losses(weight)
        is_real = len(gains) > 1 and gains.mean() > least_evidence * gains.std(ddof=1) / len(gains) ** 0.5
        return replace(self, tuned_weight=weight if is_real else 0.0)

    def likeliest(self, logits: np.ndarray) -> np.ndarray:
        """[N, shortlist], or every label: the columns that the model scores, in the labels' order."""
        return np.sort(np.argsort(-logits, axis=1, kind="stable")[:, : self.shortlist or None], axis=1)

    def mix(self, logits: np.ndarray, tuned: np.ndarray) -> np.ndarray:
        """The tuned model moves probability only among the labels that it scored."""
        columns = self.likeliest(logits)
        mixed = logits.copy()
        shortlisted = np.take_along_axis(logits, columns, 1)
        shares = log_softmax((1 - self.tuned_weight) * shortlisted + self.tuned_weight * tuned, 1)
        np.put_along_axis(mixed, columns, shares + logsumexp(shortlisted, 1, keepdims=True), 1)
        return mixed

    def arrays(self) -> files.Arrays:
        numbers = {"bias": self.bias, "mixing": np.array([self.score_weight, self.tuned_weight, self.shortlist])}
        parts = {"mean/": self.means, "spread/": self.spreads, "weights/": self.weights}
        return numbers | {prefix + name: array for prefix, part in parts.items() for name, array in part.items()}

    @classmethod
    def read(cls, arrays: files.Arrays) -> "Readout":
        score_weight, tuned_weight, shortlist = arrays["mixing"].tolist()
        means, spreads, weights = (files.unnest(prefix, arrays) for prefix in ("mean/", "spread/", "weights/"))
        return cls(arrays["bias"], score_weight, means, spreads, weights, tuned_weight, int(shortlist))


def _regressed(
    blocks: list[np.ndarray], scores: np.ndarray, targets: np.ndarray, prior: Prior
) -> tuple[np.ndarray, list[np.ndarray], np.ndarray, float]:
    """The bias, each block's weights, the left-out predictions and the scores' weight."""
    labels = scores.shape[1]
    wanted = _level(np.eye(labels)[targets]) * labels**0.5
    score_spread = float((scores - scores.mean(0)).std()) + 1e-6
    offsets, *centred = (x - x.mean(0) for x in (scores / score_spread, *blocks))
    fit = regress(centred, offsets, wanted - wanted.mean(0), prior)
    bias = wanted.mean(0) - fit.slope * scores.mean(0) / score_spread
    bias -= sum(block.mean(0) @ weights for block, weights in zip(blocks, fit.weights, strict=True))
    return bias, fit.weights, fit.left_out + wanted.mean(0), fit.slope / score_spread


def _weighings(names: Collection[str]) -> list[np.ndarray]:
    """The state gets one of a few shares, and the sentence encoder's blocks divide the rest."""
    is_state = np.array([name == STATE for name in names])
    if is_state.all() or not is_state.any():
        return [np.full(len(names), 1 / len(names))]
    return [np.where(is_state, share, (1 - share) / (len(names) - 1)) for share in _STATE_SHARES]


def _sharpness(left_out: np.ndarray, targets: np.ndarray) -> float:
    """What turns regression outputs into logits. It is fitted on predictions that did not see their row."""
    usual = np.log(_USUAL_SHARPNESS)

    def objective(log: float) -> float:
        loss = float(cross_entropy(np.exp(log) * left_out, targets)[0])
        return len(targets) * loss + _SHARPNESS_PULL * (log - usual) ** 2

    return float(np.exp(minimize_scalar(objective, bounds=(usual - 4, usual + 2), method="bounded").x))
