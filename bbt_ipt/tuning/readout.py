"""Puts the readout on top of whatever a method found.

The head reads the untuned model, whose scores on the training rows are not flattered by a search on them. The tuned
model joins it with one weight, which is set on dev rows alone.

With many labels, scoring them all would be most of the cost. The head then does without the scores, and the model
scores only the few labels that the head finds likeliest.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import PART_SEPARATOR, Example, Framing
from bbt_ipt.heads.readout import CONTRAST, LEAST_EVIDENCE, LIKENESS, SCORES, SENTENCE, STATE, Features, Readout
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.store.runs import Solution
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.predictors import NOT_FINITE_OUTPUTS, ROWS_AT_ONCE, Answers, ModelPredictor, Predictor

SHORTLIST = 4
_LEAST_PROMISE = 0.5
"""In standard errors."""


@dataclass(frozen=True)
class FeatureReader:
    backend: Backend
    untouched: Adaptation
    encoder: SentenceEncoder | None
    names: Collection[str]

    def __call__(self, rows: FramedRows) -> Features:
        features = self._of_model(rows)
        if not all(np.isfinite(feature).all() for feature in features.values()):
            raise BbtIptError(NOT_FINITE_OUTPUTS)
        if self.encoder and SENTENCE in self.names:
            features[SENTENCE] = self.encoder.embed(rows.texts)
        if self.encoder and LIKENESS in self.names:
            features |= pair_features(self.encoder.embed, rows.texts)
        return features

    def _of_model(self, rows: FramedRows) -> dict[str, np.ndarray]:
        if STATE not in self.names:
            return {SCORES: self.backend.log_probs(self.untouched, rows.inputs)[0]} if SCORES in self.names else {}
        if SCORES in self.names:
            return dict(zip((SCORES, STATE), self.backend.states(self.untouched, rows.inputs), strict=True))
        words = state_words(rows.framing)
        inputs = rows.framing.inputs(tuple(Example(row.text, words, row.earlier) for row in rows.rows))
        return {STATE: self.backend.states(self.untouched, inputs).states}


def state_words(framing: Framing) -> tuple[str, ...]:
    """A pass needs two answers, even if only its state is wanted."""
    return tuple(sorted(framing.words, key=len)[:2])


def are_pairs(texts: Collection[str]) -> bool:
    return all(PART_SEPARATOR in text for text in texts)


def pair_features(embed: Callable[[list[str]], np.ndarray], texts: Collection[str]) -> Features:
    """How a text's first part relates to the rest, which one embedding of the whole hardly shows."""
    first, _, rest = zip(*(text.partition(PART_SEPARATOR) for text in texts), strict=True)
    ours = embed(list(first))
    theirs = embed(list(rest))
    return {LIKENESS: (ours * theirs).sum(1, keepdims=True), CONTRAST: ours - theirs}


def narrowed(rows: FramedRows, readout: Readout, logits: np.ndarray) -> FramedRows:
    """The rows with only their likeliest labels to choose from."""
    if not readout.shortlist:
        return rows
    labels = rows.framing.labels
    options = (tuple(labels[column] for column in columns) for columns in readout.likeliest(logits))
    return replace(
        rows, rows=tuple(row._replace(options=option) for row, option in zip(rows.rows, options, strict=True))
    )


@dataclass(frozen=True)
class ReadoutPredictor:
    readout: Readout
    read: Callable[[FramedRows], Features]
    tuned: Predictor

    def __call__(self, rows: FramedRows) -> Answers:
        logits = self.readout.apply(self.read(rows))
        if self.readout.tuned_weight:
            logits = self.readout.mix(logits, self.tuned(narrowed(rows, self.readout, logits)).logits)
        return Answers.of(rows, logits, logits)

    def model_alone(self, rows: FramedRows) -> Answers:
        """The model's own choice among the labels that it scores."""
        return self.tuned(narrowed(rows, self.readout, self.readout.apply(self.read(rows))))


@dataclass(frozen=True)
class UntunedFit:
    """The head before any tuning. It is fitted first, so that what is missing is known before the search."""

    readout: Readout
    left_out: dict[Row, np.ndarray]
    """Each labelled row's logits, from all the other rows."""
    trained_on: frozenset[Row]
    notes: list[str]

    @classmethod
    def of(cls, reader: FeatureReader, train: FramedRows, dev: FramedRows) -> "UntunedFit":
        in_train = frozenset(train.rows)
        notes = []
        held_back = np.array([row not in in_train for row in dev.rows])
        parts = [train, dev] if held_back.any() else [train]
        kept = np.concatenate([np.ones(len(train), bool), held_back][: len(parts)])
        features = _read_all(reader, parts)
        rows = replace(train, rows=tuple(compress((row for part in parts for row in part.rows), kept)))
        chosen = {name: values[kept] for name, values in features.items()}
        readout, left_out = Readout.fit(chosen, rows.targets, labels=len(train.framing.labels))
        if SCORES not in features:
            readout = replace(readout, shortlist=SHORTLIST)
            notes.append(
                f"The model scores only the {SHORTLIST} labels that the readout finds likeliest for a row, "
                "also where it is tested alone."
            )
        return cls(readout, dict(zip(rows.rows, left_out, strict=True)), in_train, notes)

    def for_search(self, rows: FramedRows) -> FramedRows:
        """Each row with its own label and its likeliest rivals."""
        logits = self._logits(rows)
        logits[np.arange(len(rows)), rows.targets] = np.inf
        return narrowed(rows, self.readout, logits)

    def gains_nothing(self, backend: Backend, dev: FramedRows, tuned: Solution) -> bool:
        """Not even by a gain that could be chance."""
        predictor = ModelPredictor(backend, tuned.adaptation, tuned.calibration)
        return not self.joined(predictor, dev, _LEAST_PROMISE)[0].tuned_weight

    def joined(
        self, tuned: Predictor, dev: FramedRows, least_evidence: float = LEAST_EVIDENCE
    ) -> tuple[Readout, np.ndarray]:
        """The head with its weight for the tuned model, and their logits for rows that neither was fitted to."""
        held_back = np.array([row not in self.trained_on for row in dev.rows])
        if not held_back.any():
            return self.readout, self.all_logits
        logits = self._logits(dev)[held_back]
        targets = dev.targets[held_back]
        theirs = tuned(narrowed(dev, self.readout, self._logits(dev))).logits[held_back]
        columns = self.readout.likeliest(logits)
        listed, places = np.nonzero(columns == targets[:, None])
        if not len(listed):
            return self.readout, self.all_logits
        readout = self.readout.joined(
            np.take_along_axis(logits, columns, 1)[listed], theirs[listed], places, least_evidence
        )
        return readout, readout.mix(logits, theirs) if readout.tuned_weight else self.all_logits

    @property
    def all_logits(self) -> np.ndarray:
        return np.array(list(self.left_out.values()))

    def _logits(self, rows: FramedRows) -> np.ndarray:
        return np.array([self.left_out[row] for row in rows.rows])


def _read_all(reader: FeatureReader, parts: list[FramedRows]) -> Features:
    read: list[Features] = []
    total = sum(map(len, parts))
    with track("Reading the labelled rows", total) as update:
        for chunk in (chunk for part in parts for chunk in part.chunks(ROWS_AT_ONCE)):
            read.append(reader(chunk))
            update(min(total, len(read) * ROWS_AT_ONCE), "")
    return {name: np.concatenate([chunk[name] for chunk in read]) for name in read[0]}
