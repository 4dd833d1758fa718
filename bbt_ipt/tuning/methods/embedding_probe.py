"""Logistic regression on sentence embeddings, its regularization chosen on dev."""

from dataclasses import asdict
from typing import Any

import numpy as np

from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.heads.probe import Probe
from bbt_ipt.measures import metrics
from bbt_ipt.measures.losses import cross_entropy
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.store.runs import Solution
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.methods.base import Method, RowTotals
from bbt_ipt.tuning.predictors import Answers, Predictor
from bbt_ipt.tuning.trial import EncoderTrial, Fit

STRENGTHS = (1.0, 10.0, 100.0, 1000.0)


class EmbeddingProbe(Method[EncoderTrial]):
    def fit(self, trial: EncoderTrial) -> Fit:
        train = trial.train
        dev = trial.dev
        on_train = trial.encoder.embed(train.texts)
        on_dev = trial.encoder.embed(dev.texts)
        trial.meter.charge(evaluations=1, dev_evaluations=1, forward=len(train) + len(dev))
        solutions = []
        history = []
        for strength in STRENGTHS:
            probe = Probe.fit(on_train, train.targets, labels=len(train.framing.labels), strength=strength)
            solutions.append(Solution(Prompts.none(on_train.shape[1]), weights=asdict(probe)))
            history.append(judged(probe, trial, on_train, on_dev))
        return Fit(history=history, start=solutions[0], result=solutions[chosen(history)])

    def load(self, solution: Solution, source: ModelSource) -> Predictor:
        return probe_predictor(Probe(**solution.weights), source.encoder)

    def passes(self, settings: Any, rows: RowTotals) -> float:
        """None besides the one embedding of each row."""
        return 0


def judged(probe: Probe, trial: EncoderTrial, on_train: np.ndarray, on_dev: np.ndarray) -> DevCheck:
    dev = trial.dev
    scores = probe.apply(on_dev)
    return DevCheck(
        dev_loss=float(cross_entropy(scores, dev.targets)[0]),
        dev_score=metrics.measure(trial.metric, dev.choose(scores), dev.accepted),
        train_loss=float(cross_entropy(probe.apply(on_train), trial.train.targets)[0]),
        spent=trial.meter.spent(),
    )


def probe_predictor(probe: Probe, encoder: SentenceEncoder) -> Predictor:
    def predict(rows: FramedRows) -> Answers:
        scores = probe.apply(encoder.embed(rows.texts))
        return Answers.of(rows, scores, scores)

    return predict
