"""The fourth stage of a run: puts the readout on the result, and makes a predictor for each rung of the ladder."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.source import ModelSource
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.runner.plan import Plan
from bbt_ipt.runner.prepare import Prepared, cut_short
from bbt_ipt.store.runs import Solution
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.loading import feature_reader
from bbt_ipt.tuning.predictors import Answers, ModelPredictor, Predictor
from bbt_ipt.tuning.readout import ReadoutPredictor
from bbt_ipt.tuning.trial import Fit, ForwardTrial


class Rungs(NamedTuple):
    solution: Solution
    predictors: dict[str, Predictor]
    """For each rung that the run has. Several may be one object."""
    held_back: np.ndarray
    """The solution's logits for labelled rows that it was not fitted to."""


def read_out(plan: Plan, prepared: Prepared, fit: Fit, compute: Compute) -> Rungs:
    method = plan.row.method()
    trial = prepared.trial
    dev = prepared.dev
    head = prepared.head
    backend = trial.evaluator.backend if isinstance(trial, ForwardTrial) else None
    source = ModelSource(
        compute, trial.info, backend, prepared.encoder.used if prepared.encoder else None, plan.user_code.rewards
    )
    tuned: Predictor = lru_cache(maxsize=1)(method.load(fit.result, source))
    start = tuned if fit.start is fit.result else method.load(fit.start, source)
    plain = {"tuned": tuned, "start": start}
    if isinstance(trial, ForwardTrial):
        plain["untuned"] = start if fit.start.adaptation.changes_nothing else _untuned(trial, fit)
        has_references = trial.every_row and not (plan.user_code.rewards or plan.settings.max_new_tokens)
        if has_references and plain["untuned"] is not tuned:
            brief = partial(_briefly, plain["untuned"], trial)
            plain |= {rung: brief for rung, rival in plain.items() if rival is plain["untuned"]}
    if head is None:
        in_train = {row.text for row in trial.train.rows}
        held_back = [row.text not in in_train for row in dev.rows]
        has_odds = any(held_back) and not fit.trained_on_dev and dev.framing.kind != "generation"
        return Rungs(fit.result, plain, tuned(dev).logits[held_back] if has_odds else np.zeros((0, 1)))
    readout, logits = head.joined(tuned, dev) if plan.row.tunes else (head.readout, head.all_logits)
    features = lru_cache(maxsize=1)(feature_reader(readout, fit.result, source))
    if readout.shortlist:
        alone = {id(rung): ReadoutPredictor(readout, features, rung).model_alone for rung in plain.values()}
        plain = {name: alone[id(rung)] for name, rung in plain.items()}
    # These go first, because the pass that gives the states gives the untuned scores too.
    with_head = {"untuned_readout": head.readout, "tuned_readout": readout}
    predictors: dict[str, Predictor] = {
        name: ReadoutPredictor(rung, features, tuned) for name, rung in with_head.items()
    }
    return Rungs(replace(fit.result, readout=readout), predictors | plain, logits)


def _untuned(trial: ForwardTrial, fit: Fit) -> Predictor:
    """It only informs the report, so its passes are no part of the run's cost."""
    backend = trial.evaluator.backend
    untouched = fit.start.adaptation.untouched()
    if not trial.evaluator.calibrate:
        return ModelPredictor(backend, untouched)
    train = trial.evaluator.train
    log_probs = backend.log_probs(untouched, train.inputs)[0].astype(float)
    return ModelPredictor(backend, untouched, Calibration.fit(log_probs, train.targets))


def _briefly(untuned: Predictor, trial: ForwardTrial, rows: FramedRows) -> Answers:
    """The untuned model may go on for hundreds of tokens where a word is wanted. That would be most of a run's time."""
    assert trial.every_row
    has_references = rows.rows[0].outputs
    return untuned(cut_short(rows, trial.evaluator.backend, trial.every_row.rows) if has_references else rows)
