"""The predictors that a run is tested with: what it gives, and the same with each part left out."""

from dataclasses import replace
from functools import lru_cache

from bbt_ipt.backends.source import ModelSource
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.store.runs import Solution
from bbt_ipt.tuning.loading import feature_reader
from bbt_ipt.tuning.methods import MethodRow
from bbt_ipt.tuning.predictors import ModelPredictor, Predictor
from bbt_ipt.tuning.reading_out import ReadoutPredictor, UntunedFit
from bbt_ipt.tuning.trial import Fit, ForwardTrial, Trial


def rungs(
    row: MethodRow, trial: Trial, fit: Fit, head: UntunedFit | None, source: ModelSource
) -> tuple[Solution, dict[str, Predictor]]:
    """The run's solution, and a predictor for "start" and for each rung that it has. Several may be one object."""
    method = row.method()
    tuned: Predictor = lru_cache(maxsize=1)(method.load(fit.result, source))
    start = tuned if fit.start is fit.result else method.load(fit.start, source)
    plain = {"tuned": tuned, "start": start}
    if isinstance(trial, ForwardTrial):
        plain["untuned"] = start if fit.start.adaptation.changes_nothing else _untuned(trial, fit)
    if head is None:
        return fit.result, plain
    readout = head.joined(tuned) if row.tunes else head.readout
    read = lru_cache(maxsize=1)(feature_reader(readout, fit.result, source))
    # These go first, because the pass that gives the states gives the untuned scores too.
    with_head = {"untuned_readout": head.readout, "tuned_readout": readout}
    predictors: dict[str, Predictor] = {name: ReadoutPredictor(own, read, tuned) for name, own in with_head.items()}
    return replace(fit.result, readout=readout), predictors | plain


def _untuned(trial: ForwardTrial, fit: Fit) -> Predictor:
    """It only informs the report, so its passes are no part of the run's cost."""
    backend, untouched = trial.evaluator.backend, fit.start.adaptation.untouched()
    if not trial.evaluator.calibrate:
        return ModelPredictor(backend, untouched)
    scores = backend.score(untouched, trial.train.inputs)[0].astype(float)
    return ModelPredictor(backend, untouched, Calibration.fit(scores, trial.train.targets))
