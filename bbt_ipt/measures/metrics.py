"""The metrics, from 0 to 100 (Matthews from -100). A row may have several accepted answers."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import regex

from bbt_ipt.core.thoughts import split_thought
from bbt_ipt.measures.json_answers import is_same_json

Metric = Callable[[Sequence[str], Sequence[Sequence[str]]], float]
"""(predictions, each row's accepted answers) -> a score where higher is better"""

_OnRows = Callable[[np.ndarray], float]
_Prepare = Callable[[Sequence[str], Sequence[Sequence[str]]], _OnRows]
REWARD = "reward"
"""What a run on a reward records as its metric. Its scores are the mean reward, in the reward's own units."""
RECOVERED = "recovered"
"""What a baked run records: the share of the system prompt's effect that it has without that prompt."""
JSON_MATCH = "json_match"
SOFT_METRICS = ("token_f1", "rouge_l", "chrf")
"""Those that give credit for a part of an answer."""
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"(?V1)[{_UNSPACED}]|(?:(?<![\w.])-)?(?:(?<![\w.])\.)?\d+(?:[.,:/]\d+)*(?![\w--[{_UNSPACED}]])|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+"
)
_THOUSANDS = regex.compile(r"(?<=(?<![\d.])[1-9]\d{0,2}(?:,\d{3})*),(?=\d{3}(?!\d))")
_WITHIN_A_WORD = regex.compile(r"(?<=\p{L})\p{P}+(?=\w)|(?<=\w)\p{P}+(?=\p{L})")
_RESAMPLES = 200
_CONFIDENCE_BINS = 10


def words_of(text: str) -> list[str]:
    """In lower case, without punctuation. A number keeps its sign and point. Unspaced scripts go by character."""
    text = unicodedata.normalize("NFC", text).lower().replace("−", "-")
    return _WORD.findall(_THOUSANDS.sub("", text))


def _words(text: str) -> list[str]:
    """As SQuAD does, it also drops articles, and joins what punctuation within a word parts."""
    words = words_of(_WITHIN_A_WORD.sub("", text))
    # An answer that is only "A" or "+" must not equal every other such answer.
    return [word for word in words if word not in ("a", "an", "the")] or words or text.lower().split()


def _overlap_f1(prediction: str, answer: str) -> float:
    predicted = Counter(_words(prediction))
    wanted = Counter(_words(answer))
    return 2 * (predicted & wanted).total() / max(predicted.total() + wanted.total(), 1)


class _RougeWords:
    """rouge-score's own tokenizer drops every letter outside ASCII."""

    def tokenize(self, text: str) -> list[str]:
        return words_of(text)


def _rouge_l(prediction: str, answer: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=_RougeWords()).score(answer, prediction)["rougeL"].fmeasure


def _chrf(prediction: str, answer: str) -> float:
    """chrF (Popović, 2015) by sacrebleu, on the text as typed: case, punctuation and white space count."""
    from sacrebleu.metrics import CHRF

    return 1.0 if prediction == answer else CHRF(whitespace=True).sentence_score(prediction, [answer]).score / 100


def _mean_of_best(match: Callable[[str, str], float]) -> _Prepare:
    def prepare(predictions: Sequence[str], accepted: Sequence[Sequence[str]]) -> _OnRows:
        pairs = zip(predictions, accepted, strict=True)
        values = np.array(
            [max(match(guess, split_thought(answer)[1]) for answer in answers) for guess, answers in pairs]
        )
        return lambda rows: values[rows].mean()

    return prepare


def _over_classes(measure: Callable[[np.ndarray, np.ndarray], float]) -> _Prepare:
    def prepare(predictions: Sequence[str], accepted: Sequence[Sequence[str]]) -> _OnRows:
        truth = truths(predictions, accepted)
        number = {label: n for n, label in enumerate(dict.fromkeys([*truth, *predictions]))}
        classes = np.array([[number[label] for label in side] for side in (truth, predictions)])
        return lambda rows: measure(*classes[:, rows])

    return prepare


def _class_counts(truth: np.ndarray, predicted: np.ndarray) -> list[np.ndarray]:
    """For each class: its right predictions, its rows, and all its predictions.

    A run measures 200 resamples, on which scikit-learn's checks of its input would take most of a second.
    """
    classes = max(truth.max(), predicted.max()) + 1
    return [
        np.bincount(side, minlength=classes).astype(float) for side in (truth[truth == predicted], truth, predicted)
    ]


def _macro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    right, rows, guesses = _class_counts(truth, predicted)
    occurs = rows + guesses > 0
    return (2 * right[occurs] / (rows + guesses)[occurs]).mean()


def _matthews(truth: np.ndarray, predicted: np.ndarray) -> float:
    right, rows, guesses = _class_counts(truth, predicted)
    total = len(truth)
    spread = (total**2 - rows @ rows) * (total**2 - guesses @ guesses)
    return (right.sum() * total - rows @ guesses) / spread**0.5 if spread else 0.0


METRICS: dict[str, _Prepare] = {
    "accuracy": _mean_of_best(lambda prediction, answer: prediction == answer),
    "macro_f1": _over_classes(_macro_f1),
    "matthews": _over_classes(_matthews),
    "exact_match": _mean_of_best(lambda prediction, answer: _words(prediction) == _words(answer)),
    "token_f1": _mean_of_best(_overlap_f1),
    "rouge_l": _mean_of_best(_rouge_l),
    "chrf": _mean_of_best(_chrf),
    JSON_MATCH: _mean_of_best(is_same_json),
}


BY_ROW = set(METRICS) - {"macro_f1", "matthews"}
"""Those that are a mean over the rows."""


def measure(metric: str, predictions: Sequence[str], accepted: Sequence[Sequence[str]]) -> float:
    return 100 * float(METRICS[metric](predictions, accepted)(np.arange(len(predictions))))


def resampled(metric: str, predictions: Sequence[str], accepted: Sequence[Sequence[str]]) -> list[float]:
    """The metric on bootstrap samples of the rows. Every run draws the same ones, so they pair up."""
    return [round(100 * value, 2) for value in bootstrap(METRICS[metric](predictions, accepted), len(predictions))]


def bootstrap(on_rows: _OnRows, rows: int) -> list[float]:
    # RandomState's stream is frozen across numpy releases, which Generator's is not.
    generator = np.random.RandomState(0)
    return [float(on_rows(generator.randint(rows, size=rows))) for _ in range(_RESAMPLES)]


def interval(metric: str, resamples: Sequence[float], rows: int) -> list[float]:
    """95%. A bootstrap has no width if all rows score alike, so it then allows for rows that the sample has missed."""
    low, high = np.percentile(resamples, [2.5, 97.5]).tolist()
    if low < high:
        return [low, high]
    missed = 1 - 0.025 ** (1 / rows)
    best = 1.0 if metric == REWARD else 100.0
    return [low - missed * max(low, 0), high + missed * max(best - high, 0)]


def exact_share(metric: str, predictions: Sequence[str], accepted: Sequence[Sequence[str]]) -> float:
    """What stands beside a soft metric. chrF is for answers whose case and punctuation count, so there they do."""
    return measure("accuracy" if metric == "chrf" else "exact_match", predictions, accepted)


class LabelScores(NamedTuple):
    label: str
    precision: float
    recall: float
    f1: float
    rows: int


def truths(predictions: Sequence[str], accepted: Sequence[Sequence[str]]) -> list[str]:
    """One answer for each row: the prediction, if that is accepted."""
    return [guess if guess in answers else answers[0] for guess, answers in zip(predictions, accepted, strict=True)]


def by_label(predictions: Sequence[str], accepted: Sequence[Sequence[str]], labels: Sequence[str]) -> list[LabelScores]:
    """For `labels`, and then for any other that a row has."""
    truth = truths(predictions, accepted)
    rows = Counter(truth)
    guesses = Counter(predictions)
    right = Counter(guess for guess, label in zip(predictions, truth, strict=True) if guess == label)

    def share(label: str, of: float) -> float:
        return 100 * right[label] / of if of else 0.0

    return [
        LabelScores(n, share(n, guesses[n]), share(n, rows[n]), share(n, (guesses[n] + rows[n]) / 2), rows[n])
        for n in dict.fromkeys([*labels, *truth])
    ]


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """The expected gap between confidence and accuracy, in ten bins of equal width (Guo et al., arXiv 1706.04599)."""
    bins = np.ceil(confidences * _CONFIDENCE_BINS).astype(int)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(bins))
