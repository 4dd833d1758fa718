"""The fifth stage of a run: scores a finished fit on the test rows. Nothing else in a run reads them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Framing, Generated
from bbt_ipt.measures import metrics
from bbt_ipt.measures.json_answers import are_records, json_scores
from bbt_ipt.runner.harm_check import harm_figures
from bbt_ipt.runner.plan import Plan
from bbt_ipt.runner.prepare import Prepared
from bbt_ipt.store.run_record import Gain, Ladder, RewardScores, StartAndResult
from bbt_ipt.tasks.shots import row_id
from bbt_ipt.tasks.task import FramedRows, Task
from bbt_ipt.tuning.predictors import ROWS_AT_ONCE, ModelPredictor, Predictor
from bbt_ipt.tuning.rewards.calling import Rewards, mean_reward
from bbt_ipt.tuning.trial import Fit, ForwardTrial

_WEAKEST = 5
_EXAMPLES = 3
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
    rewards: Rewards | None = None
    generated: list[Generated] = field(default_factory=list)
    predictions: list[str] = field(default_factory=list)
    uncalibrated: list[str] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    """Generation has none."""

    @property
    def as_written(self) -> list[str]:
        """The answers as a reward gets them, if those differ from the predictions."""
        differs = self.rewards and any(answer.completion != answer.text for answer in self.generated)
        return [answer.completion for answer in self.generated] if differs else []

    @cached_property
    def by_reward(self) -> np.ndarray:
        """[rows, rewards]"""
        assert self.rewards
        return self.rewards.apart(self.task.test, self.generated)

    @property
    def score(self) -> float:
        if self.rewards:
            return mean_reward(self.rewards.total(self.by_reward))
        return score_of(self.task, self.predictions)

    @property
    def uncalibrated_score(self) -> float:
        return self.score if self.generated else score_of(self.task, self.uncalibrated)

    @property
    def calibration_error(self) -> float | None:
        right = [guess in row.outputs for guess, row in zip(self.predictions, self.task.test, strict=True)]
        return metrics.calibration_error(np.array(self.confidences), np.array(right)) if self.confidences else None

    @cached_property
    def resamples(self) -> list[float]:
        if self.rewards:
            totals = self.rewards.total(self.by_reward)
            return [round(mean, 4) for mean in metrics.bootstrap(lambda rows: mean_reward(totals[rows]), len(totals))]
        return metrics.resampled(self.task.metric, self.predictions, [row.outputs for row in self.task.test])

    def rows_that_differ(self, other: "Tested") -> int:
        return sum(map(str.__ne__, self.predictions, other.predictions))


def score_of(task: Task, predictions: list[str]) -> float:
    return metrics.measure(task.metric, predictions, [row.outputs for row in task.test])


def majority_score(task: Task) -> float | None:
    if not task.labels:
        return None
    commonest = Counter(row.outputs[0] for row in task.test).most_common(1)[0][0]
    return score_of(task, [commonest] * len(task.test))


def run_on_test_rows(
    predictors: Mapping[str, Predictor], task: Task, framing: Framing, rewards: Rewards | None = None
) -> dict[str, Tested]:
    """A predictor that has several names runs once. Without test rows, nothing is tested."""
    if not task.test:
        return {}
    distinct = {id(predict): (predict, Tested(task, rewards)) for predict in predictors.values()}
    with track("Testing", len(task.test)) as update:
        for rows in FramedRows(framing, task.test).chunks(ROWS_AT_ONCE):
            for predict, tested in distinct.values():
                answers = predict(rows)
                tested.predictions += answers.predictions
                tested.generated += answers.generated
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
    start = tested["start"]
    tuned = tested["tuned"]
    result = result_of(tested)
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
    changed = ours.rows_that_differ(theirs)
    is_clear = changed >= _FEWEST_TELLING_ROWS and not low <= 0 <= high
    return Gain(points=ours.score - theirs.score, low=low, high=high, beyond_noise=is_clear)


def examples_of(tested: Mapping[str, Tested]) -> list[tuple[str, str, str]]:
    """The first few, so that none is picked for looking good."""
    if not tested or tested["untuned"] is tested["tuned"]:
        return []
    texts = [row.text for row in tested["tuned"].task.test[:_EXAMPLES]]
    return list(zip(texts, tested["untuned"].predictions, tested["tuned"].predictions, strict=False))


def user_score(plan: Plan, predictions: Sequence[str]) -> float | None:
    """What the user's own functions make of these texts, as answers to the test rows."""
    rewards = plan.user_code.rewards
    if rewards:
        answers = list(map(Generated.of_text, predictions))
        return mean_reward(rewards.total(rewards.apart(plan.task.test, answers)))
    metric = plan.user_code.metric
    return float(metric(predictions, [row.outputs for row in plan.task.test])) if metric else None


def of_generation(
    plan: Plan, predictors: Mapping[str, Predictor], framing: Framing, tested: Mapping[str, Tested]
) -> dict[str, Any]:
    """Each reward apart, what a soft score would hide, and the harm to ordinary answers."""
    if not tested:
        return {}
    figures: dict[str, Any] = {
        "user_score": user_score(plan, result_of(tested).as_written or result_of(tested).predictions)
    }
    rewards = plan.user_code.rewards
    if rewards:
        before, after = (np.ma.masked_invalid(tested[rung].by_reward).mean(0).tolist() for rung in ("untuned", "tuned"))
        figures["rewards"] = [
            RewardScores(name=name, weight=weight, untuned=untuned, tuned=tuned)
            for name, weight, untuned, tuned in zip(rewards.names, rewards.weights, before, after, strict=True)
        ]
        figures["reward_digest"] = rewards.digest
    if framing.kind != "generation":
        return figures
    result = result_of(tested)
    metric = plan.task.metric
    accepted = [row.outputs for row in plan.task.test]
    figures["cut_answers"] = sum(answer.cut for answer in result.generated)
    if metric in metrics.SOFT_METRICS:
        figures["exact_match"] = metrics.exact_share(metric, result.predictions, accepted)
    if metric in metrics.METRICS and are_records(accepted):
        figures["json_scores"] = json_scores(result.predictions, accepted)
    if plan.row.tunes:
        figures |= harm_figures(plan, predictors, framing, {rung: own.predictions for rung, own in tested.items()})
    return figures


def against_msf(prepared: Prepared, fit: Fit, task: Task) -> dict[str, Any]:
    """For a seen task, the reference for the optimization gap."""
    trial = prepared.trial
    shortlists = prepared.head and prepared.head.readout.shortlist
    if shortlists or not (isinstance(trial, ForwardTrial) and fit.subspace and fit.subspace.tasks and task.test):
        return {}
    seen = fit.subspace.seen(task.name, trial.train.framing)
    if seen is None or task.metric in (metrics.REWARD, metrics.RECOVERED):
        return {"seen": False}
    evaluator = replace(trial.evaluator, meter=Meter())  # it is no part of the run's cost
    reconstructed = fit.subspace.with_unit(seen.unit).decode(
        np.pad([seen.code], ((0, 0), (0, fit.subspace.measured_dim)))
    )
    calibration = evaluator.evaluate_and_check(reconstructed).calibration if evaluator.calibrate else None
    predictor = ModelPredictor(evaluator.backend, reconstructed, calibration)
    (tested,) = run_on_test_rows({"msf": predictor}, task, trial.train.framing).values()
    shared_rows = sum(row_id(row) in seen.row_hashes.split() for row in trial.train.rows)
    return {"seen": True, "reconstructed_score": tested.score, "shots_seen_by_msf": shared_rows}
