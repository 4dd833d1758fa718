"""Puts the readout on top of whatever a method found.

The head reads the untuned model, whose scores on the training rows are not flattered by a search on them. The tuned
model joins it with one weight, which is set on dev rows alone.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError, NotOffered
from bbt_ipt.core.progress import log, track
from bbt_ipt.core.records import PART_SEPARATOR
from bbt_ipt.heads.readout import CONTRAST, LIKENESS, SCORES, SENTENCE, STATE, Features, Readout
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.predictors import NOT_FINITE_SCORES, ROWS_AT_ONCE, Answers, Predictor


@dataclass(frozen=True)
class FeatureReader:
    backend: Backend
    untouched: Adaptation
    encoder: SentenceEncoder | None
    names: Collection[str]

    def __call__(self, rows: FramedRows) -> Features:
        if STATE in self.names:
            features = dict(zip((SCORES, STATE), self.backend.states(self.untouched, rows.inputs), strict=True))
        else:
            features = {SCORES: self.backend.score(self.untouched, rows.inputs)[0]}
        if not all(np.isfinite(own).all() for own in features.values()):
            raise BbtIptError(NOT_FINITE_SCORES)
        if self.encoder and SENTENCE in self.names:
            features[SENTENCE] = self.encoder.embed(rows.texts)
        if self.encoder and LIKENESS in self.names:
            features |= pair_features(self.encoder.embed, rows.texts)
        return features


def are_pairs(texts: Collection[str]) -> bool:
    return all(PART_SEPARATOR in text for text in texts)


def pair_features(embed: Callable[[list[str]], np.ndarray], texts: Collection[str]) -> Features:
    """How a text's first part relates to the rest, which one embedding of the whole hardly shows."""
    first, _, rest = zip(*(text.partition(PART_SEPARATOR) for text in texts), strict=True)
    ours, theirs = embed(list(first)), embed(list(rest))
    return {LIKENESS: (ours * theirs).sum(1, keepdims=True), CONTRAST: ours - theirs}


@dataclass(frozen=True)
class ReadoutPredictor:
    readout: Readout
    read: Callable[[FramedRows], Features]
    tuned: Predictor

    def __call__(self, rows: FramedRows) -> Answers:
        features = self.read(rows)
        logits = self.readout.apply(features)
        if self.readout.tuned_weight:
            logits = self.readout.mix(logits, self.tuned(rows).logits)
        return Answers.of(rows, logits, features[SCORES])


@dataclass(frozen=True)
class UntunedFit:
    """The head before any tuning. It is fitted first, so that what is missing is known before the search."""

    readout: Readout
    dev: FramedRows
    held_back: np.ndarray
    """Which of the dev rows are no training rows."""
    left_out: np.ndarray
    """Their logits, each from all the other rows."""
    rows: int
    notes: list[str]

    @classmethod
    def of(cls, reader: FeatureReader, train: FramedRows, dev: FramedRows) -> "UntunedFit":
        in_train, notes = set(train.rows), []
        held_back = np.array([row not in in_train for row in dev.rows])
        parts = [train, dev] if held_back.any() else [train]
        kept = np.concatenate([np.ones(len(train), bool), held_back][: len(parts)])
        try:
            features = _read_all(reader, parts)
        except NotOffered as error:
            notes.append(f"The readout goes without the model's states. {error}")
            log.warning(notes[-1])
            features = _read_all(replace(reader, names=set(reader.names) - {STATE}), parts)
        targets = np.concatenate([part.targets for part in parts])[kept]
        chosen = {name: values[kept] for name, values in features.items()}
        readout, left_out = Readout.fit(chosen, targets, labels=len(train.framing.labels))
        return cls(readout, dev, held_back, left_out[len(train) :], len(targets), notes)

    def joined(self, tuned: Predictor) -> Readout:
        if not self.held_back.any():
            return self.readout
        logits = tuned(self.dev).logits[self.held_back]
        return self.readout.joined(self.left_out, logits, self.dev.targets[self.held_back])


def _read_all(reader: FeatureReader, parts: list[FramedRows]) -> Features:
    read: list[Features] = []
    with track("Reading the labelled rows", sum(map(len, parts))) as update:
        for chunk in (chunk for part in parts for chunk in part.chunks(ROWS_AT_ONCE)):
            read.append(reader(chunk))
            update(sum(len(own[SCORES]) for own in read), "")
    return {name: np.concatenate([own[name] for own in read]) for name in read[0]}
