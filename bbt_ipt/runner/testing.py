"""The fifth stage of a run: scores a finished fit on the test rows. Nothing else in a run reads them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Framing
from bbt_ipt.measures import metrics
from bbt_ipt.runner.reading import Read
from bbt_ipt.store.run_record import Gain, Ladder, StartAndResult
from bbt_ipt.tasks.shots import row_id
from bbt_ipt.tasks.task import FramedRows, Task
from bbt_ipt.tuning.predictors import ROWS_AT_ONCE, ModelPredictor, Predictor
from bbt_ipt.tuning.trial import Fit, ForwardTrial

_WEAKEST = 5
_FEWEST_TELLING_ROWS = 6  # five rows that all change for the better do so by chance one time in sixteen
_PARTS = {
    "start": ("start", "untuned"),
    "search": ("tuned", "untuned"),
    "search_over_start": ("tuned", "start"),
    "readout": ("untuned_readout", "untuned"),
    "search_over_readout": ("tuned_readout", "untuned_readout"),
}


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

    @cached_property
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
        return dict.fromkeys(("start_score", "test_score", "uncalibrated", "majority_score")) | {
            "test_resamples": [],
            "ladder": None,
        }
    start, tuned, result = tested["start"], tested["tuned"], result_of(tested)
    by_label = (
        metrics.by_label(result.predictions, [row.outputs for row in task.test], task.labels) if task.labels else []
    )
    weakest = sorted((row for row in by_label if row.rows and row.f1 < 100), key=lambda row: row.f1)[:_WEAKEST]
    return {
        "start_score": start.score,
        "test_score": result.score,
        "uncalibrated": StartAndResult(start_score=start.uncalibrated_score, test_score=tuned.uncalibrated_score),
        "ladder": Ladder.model_validate(
            {rung: tested[rung].score if rung in tested else None for rung in Ladder.model_fields}
        ),
        "gains": {part: _gain(tested[a], tested[b]) for part, (a, b) in _PARTS.items() if a in tested and b in tested},
        "test_resamples": result.resamples,
        "tuned_resamples": None if tuned is result else tuned.resamples,
        "calibration_error": result.calibration_error,
        "majority_score": majority_score(task),
        "weakest_labels": {row.label: row.f1 for row in weakest},
    }


def _gain(ours: Tested, theirs: Tested) -> Gain:
    low, high = np.percentile(np.subtract(ours.resamples, theirs.resamples), [2.5, 97.5]).tolist()
    changed = sum(map(str.__ne__, ours.predictions, theirs.predictions))
    is_clear = changed >= _FEWEST_TELLING_ROWS and not low <= 0 <= high
    return Gain(points=ours.score - theirs.score, low=low, high=high, beyond_noise=is_clear)


def against_msf(read: Read, fit: Fit, task: Task) -> dict[str, Any]:
    """For a seen task, the reference for the optimization gap."""
    trial, shortlists = read.trial, read.head and read.head.readout.shortlist
    if shortlists or not (isinstance(trial, ForwardTrial) and fit.subspace and fit.subspace.tasks and task.test):
        return {}
    seen = fit.subspace.seen(task.name, trial.train.framing)
    if seen is None:
        return {"seen": False}
    evaluator = replace(trial.evaluator, meter=Meter())  # it is no part of the run's cost
    reconstructed = fit.subspace.with_unit(seen.unit).decode(np.array([seen.code]))
    calibration = evaluator.evaluate_and_check(reconstructed).calibration if evaluator.calibrate else None
    predictor = ModelPredictor(evaluator.backend, reconstructed, calibration)
    (tested,) = run_on_test_rows({"msf": predictor}, task, trial.train.framing).values()
    shared_rows = sum(row_id(row) in seen.row_hashes.split() for row in trial.train.rows)
    return {"seen": True, "reconstructed_score": tested.score, "shots_seen_by_msf": shared_rows}
