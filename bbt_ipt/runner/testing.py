"""Scores a finished fit on the test rows. Nothing else in a run reads them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Framing
from bbt_ipt.measures import metrics
from bbt_ipt.store.run_record import Ladder, StartAndResult
from bbt_ipt.tasks.shots import row_id
from bbt_ipt.tasks.task import FramedRows, Task
from bbt_ipt.tuning.predictors import ROWS_AT_ONCE, ModelPredictor, Predictor
from bbt_ipt.tuning.trial import Fit, ForwardTrial, Trial

_WEAKEST = 5


@dataclass
class Tested:
    """One predictor's answers to the test rows."""

    task: Task
    predictions: list[str] = field(default_factory=list)
    uncalibrated: list[str] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    """Generation has none."""

    @property
    def score(self) -> float:
        return score_of(self.task, self.predictions)

    @property
    def uncalibrated_score(self) -> float:
        return score_of(self.task, self.uncalibrated)

    @property
    def calibration_error(self) -> float | None:
        right = [guess in row.outputs for guess, row in zip(self.predictions, self.task.test, strict=True)]
        return metrics.calibration_error(np.array(self.confidences), np.array(right)) if self.confidences else None

    @property
    def resamples(self) -> list[float]:
        return metrics.resampled(self.task.metric, self.predictions, [row.outputs for row in self.task.test])


def score_of(task: Task, predictions: list[str]) -> float:
    return metrics.measure(task.metric, predictions, [row.outputs for row in task.test])


def majority_score(task: Task) -> float | None:
    commonest = Counter(row.outputs[0] for row in task.test).most_common(1)[0][0]
    return score_of(task, [commonest] * len(task.test)) if task.labels else None


def run_on_test_rows(predictors: Mapping[str, Predictor], task: Task, framing: Framing) -> dict[str, Tested]:
    """A predictor that has several names runs once."""
    distinct = {id(predict): (predict, Tested(task)) for predict in predictors.values()}
    with track("Testing", len(task.test)) as update:
        for rows in FramedRows(framing, task.test).chunks(ROWS_AT_ONCE):
            for predict, tested in distinct.values():
                answers = predict(rows)
                tested.predictions += answers.predictions
                tested.uncalibrated += answers.uncalibrated
                tested.confidences += softmax(answers.logits, -1).max(-1).tolist() if answers.logits.size else []
            update(len(tested.predictions), "")
    return {name: distinct[id(predict)][1] for name, predict in predictors.items()}


def result_of(tested: Mapping[str, Tested]) -> Tested:
    """What `predict` gives."""
    return tested.get("tuned_readout", tested["tuned"])


def test_figures(tested: Mapping[str, Tested], task: Task) -> dict[str, Any]:
    """The fields of a run's record that come from the test rows."""
    if not tested:
        return dict.fromkeys(("start_score", "test_score", "uncalibrated", "majority_score")) | {"test_resamples": []}
    start, tuned, result = tested["start"], tested["tuned"], result_of(tested)
    by_label = (
        metrics.by_label(result.predictions, [row.outputs for row in task.test], task.labels) if task.labels else []
    )
    weakest = sorted((own for own in by_label if own.rows and own.f1 < 100), key=lambda own: own.f1)[:_WEAKEST]
    return {
        "start_score": start.score,
        "test_score": result.score,
        "uncalibrated": StartAndResult(start_score=start.uncalibrated_score, test_score=tuned.uncalibrated_score),
        "ladder": Ladder.model_validate(
            {rung: tested[rung].score if rung in tested else None for rung in Ladder.model_fields}
        ),
        "test_resamples": result.resamples,
        "tuned_resamples": None if tuned is result else tuned.resamples,
        "calibration_error": result.calibration_error,
        "majority_score": majority_score(task),
        "weakest_labels": {own.label: own.f1 for own in weakest},
    }


class AgainstMsf(NamedTuple):
    """For a seen task, the reference for the optimization gap."""

    seen: bool | None = None
    reconstructed_score: float | None = None
    shots_seen_by_msf: int | None = None


def against_msf(trial: Trial, fit: Fit, task: Task) -> AgainstMsf:
    if not (isinstance(trial, ForwardTrial) and fit.subspace and fit.subspace.tasks and task.test):
        return AgainstMsf()
    seen = fit.subspace.seen(task.name, trial.train.framing)
    if seen is None:
        return AgainstMsf(seen=False)
    evaluator = replace(trial.evaluator, meter=Meter())  # it is no part of the run's cost
    reconstructed = fit.subspace.with_unit(seen.unit).decode(np.array([seen.code]))
    calibration = evaluator.evaluate_and_check(reconstructed).calibration if evaluator.calibrate else None
    predictor = ModelPredictor(evaluator.backend, reconstructed, calibration)
    (tested,) = run_on_test_rows({"msf": predictor}, task, trial.train.framing).values()
    return AgainstMsf(True, tested.score, sum(row_id(row) in seen.row_hashes.split() for row in trial.train.rows))
