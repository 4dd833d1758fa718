"""The six metrics, from 0 to 100 (Matthews from -100). A row may have several accepted answers."""

import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

Metric = Callable[[Sequence[str], Sequence[Sequence[str]]], float]
"""(predictions, each row's accepted answers) -> a score where higher is better"""


def _words(text: str) -> list[str]:
    """SQuAD's normalization: lower case, without punctuation or articles."""
    text = unicodedata.normalize("NFKC", text).lower()
    words = text.translate(str.maketrans("", "", string.punctuation)).split()
    # An answer that is only "A" or "+" must not equal every other such answer.
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()


def _overlap_f1(prediction: str, answer: str) -> float:
    predicted, wanted = Counter(_words(prediction)), Counter(_words(answer))
    return 2 * (predicted & wanted).total() / max(predicted.total() + wanted.total(), 1)


class _RougeWords:
    """rouge-score's own tokenizer drops every letter outside ASCII."""

    def tokenize(self, text: str) -> list[str]:
        return "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text.lower()).split()


def _rouge_l(prediction: str, answer: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=_RougeWords()).score(answer, prediction)["rougeL"].fmeasure


def _mean_of_best(match: Callable[[str, str], float]) -> Metric:
    def metric(predictions: Sequence[str], accepted: Sequence[Sequence[str]]) -> float:
        pairs = zip(predictions, accepted, strict=True)
        return 100 * fmean(max(match(guess, answer) for answer in answers) for guess, answers in pairs)

    return metric


def _as_classes(predictions: Sequence[str], accepted: Sequence[Sequence[str]]) -> np.ndarray:
    truth = [p if p in answers else answers[0] for p, answers in zip(predictions, accepted, strict=True)]
    return np.unique([truth, list(predictions)], return_inverse=True)[1].reshape(2, -1)


def _macro_f1(predictions: Sequence[str], accepted: Sequence[Sequence[str]]) -> float:
    from sklearn.metrics import f1_score

    return 100 * float(f1_score(*_as_classes(predictions, accepted), average="macro", zero_division=0))


def _matthews(predictions: Sequence[str], accepted: Sequence[Sequence[str]]) -> float:
    from sklearn.metrics import matthews_corrcoef

    classes = _as_classes(predictions, accepted)
    return 100 * float(matthews_corrcoef(*classes)) if classes.any() else 0.0


METRICS: dict[str, Metric] = {
    "accuracy": _mean_of_best(lambda prediction, answer: prediction == answer),
    "macro_f1": _macro_f1,
    "matthews": _matthews,
    "exact_match": _mean_of_best(lambda prediction, answer: _words(prediction) == _words(answer)),
    "token_f1": _mean_of_best(_overlap_f1),
    "rouge_l": _mean_of_best(_rouge_l),
}
