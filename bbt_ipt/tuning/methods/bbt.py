"""Black-Box Tuning (Sun et al., 2022): CMA-ES in a random projection of a soft prompt."""

from dataclasses import replace

from bbt_ipt.tuning.methods.black_box import BlackBoxSearch
from bbt_ipt.tuning.trial import Fit, ForwardTrial

POPULATION, STEP_SIZE = 20, 1.0


class BlackBoxTuning(BlackBoxSearch):
    def fit(self, trial: ForwardTrial) -> Fit:
        own = trial.settings
        settings = own.changed(
            method="cma", population=own.population or POPULATION, step_size=own.step_size or STEP_SIZE
        )
        return super().fit(replace(trial, settings=settings, learned=None))
