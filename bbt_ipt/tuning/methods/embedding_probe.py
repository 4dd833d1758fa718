"""Logistic regression on sentence embeddings, its regularization chosen on dev."""

from dataclasses import asdict

from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.heads.probe import Probe
from bbt_ipt.measures import metrics
from bbt_ipt.measures.losses import cross_entropy
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.store.runs import Solution
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.methods.base import Method
from bbt_ipt.tuning.predictors import Answers, Predictor
from bbt_ipt.tuning.trial import EncoderTrial, Fit

STRENGTHS = (1.0, 10.0, 100.0, 1000.0)


class EmbeddingProbe(Method[EncoderTrial]):
    def fit(self, trial: EncoderTrial) -> Fit:
        train, dev, cost = trial.train, trial.dev, trial.meter.cost
        on_train, on_dev = trial.encoder.embed(train.texts), trial.encoder.embed(dev.texts)
        cost.evaluations = cost.dev_evaluations = 1
        cost.forward_examples = len(train) + len(dev)
        solutions, history = [], []
        for strength in STRENGTHS:
            probe = Probe.fit(on_train, train.targets, labels=len(train.framing.labels), strength=strength)
            scores = probe.apply(on_dev)
            solutions.append(Solution(Prompts.none(on_train.shape[1]), weights=asdict(probe)))
            history.append(
                DevCheck(
                    dev_loss=float(cross_entropy(scores, dev.targets)[0]),
                    dev_score=metrics.measure(trial.metric, dev.choose(scores), dev.accepted),
                    train_loss=float(cross_entropy(probe.apply(on_train), train.targets)[0]),
                    spent=trial.meter.spent(),
                )
            )
        return Fit(history=history, start=solutions[0], result=solutions[chosen(history)])

    def load(self, solution: Solution, source: ModelSource) -> Predictor:
        encoder, probe = source.encoder, Probe(**solution.weights)

        def predict(rows: FramedRows) -> Answers:
            scores = probe.apply(encoder.embed(rows.texts))
            return Answers.of(rows, scores, scores)

        return predict
