"""The one place where a predictor is built, for a run's own test rows and for `predict` alike."""

from bbt_ipt.backends.source import ModelSource
from bbt_ipt.heads.readout import SCORES, Readout
from bbt_ipt.store.runs import Solution
from bbt_ipt.tuning.methods import MethodRow
from bbt_ipt.tuning.predictors import Predictor
from bbt_ipt.tuning.readout import FeatureReader, ReadoutPredictor


def feature_reader(readout: Readout, solution: Solution, source: ModelSource) -> FeatureReader:
    encoder = source.encoder if source.sentences else None
    names = {*readout.weights, *([] if readout.shortlist else [SCORES])}
    return FeatureReader(source.backend, solution.adaptation.untouched(), encoder, names)


def predictor_of(row: MethodRow, solution: Solution, source: ModelSource) -> Predictor:
    tuned = row.method().load(solution, source)
    readout = solution.readout
    return ReadoutPredictor(readout, feature_reader(readout, solution, source), tuned) if readout else tuned
