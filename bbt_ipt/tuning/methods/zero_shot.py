"""The model as it is, with or without calibration."""

from dataclasses import replace

from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.meter import Meter
from bbt_ipt.store.runs import Solution
from bbt_ipt.tuning.methods.base import Method
from bbt_ipt.tuning.trial import Fit, ForwardTrial


class ZeroShot(Method[ForwardTrial]):
    def fit(self, trial: ForwardTrial) -> Fit:
        evaluator = trial.evaluator
        untuned = Prompts.none(trial.info.hidden_size)
        uncounted = replace(evaluator, meter=Meter())  # scoring that only informs the report is no cost
        calibrates_alone = evaluator.calibrate and not trial.settings.readout  # the readout has counted this pass
        check = uncounted.check(
            untuned, (evaluator if calibrates_alone else uncounted).evaluate(untuned, evaluator.train)
        )
        check.spent = trial.meter.spent()
        solution = Solution(untuned, check.calibration)
        return Fit(history=[check], start=solution, result=solution)
