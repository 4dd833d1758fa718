"""Black-Box Tuning (Sun et al., 2022): CMA-ES in a random projection of a soft prompt."""

from dataclasses import replace

from bbt_ipt.core.run_settings import SearchSettings
from bbt_ipt.tuning.methods.black_box import BlackBoxSearch
from bbt_ipt.tuning.trial import Fit, ForwardTrial

POPULATION = 20
STEP_SIZE = 1.0


class BlackBoxTuning(BlackBoxSearch):
    def fit(self, trial: ForwardTrial) -> Fit:
        given = trial.settings.model_dump(exclude_none=True)
        defaults = {"population": POPULATION, "step_size": STEP_SIZE}
        settings = SearchSettings(**defaults | given | {"method": "cma", "tune": "prompt"})
        return super().fit(replace(trial, settings=settings, learned=None))
