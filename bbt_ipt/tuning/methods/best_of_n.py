"""Best-of-n: nothing is tuned. Each prompt is answered several times, and the reward picks among the answers."""

from dataclasses import replace
from functools import partial

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.measures.metrics import REWARD
from bbt_ipt.store.runs import Solution
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.methods.zero_shot import ZeroShot
from bbt_ipt.tuning.objectives.reward import RewardObjective
from bbt_ipt.tuning.predictors import Answers, Predictor, generate
from bbt_ipt.tuning.trial import Fit, ForwardTrial

SAMPLES = 8
TEMPERATURE = 1.0
_SAVED_AS = "sampling"


class BestOfN(ZeroShot):
    def fit(self, trial: ForwardTrial) -> Fit:
        untuned = super().fit(trial)
        settings = trial.settings
        sampling = np.array([settings.samples, settings.seed, settings.is_guarded])
        return replace(untuned, result=replace(untuned.result, weights={_SAVED_AS: sampling}))

    def load(self, solution: Solution, source: ModelSource) -> Predictor:
        if _SAVED_AS not in solution.weights:
            return super().load(solution, source)
        if source.rewards is None:
            raise BbtIptError("A best-of-n run calls its reward for every answer. Name it again with --reward.")
        samples, seed, guards = solution.weights[_SAVED_AS].tolist()
        objective = RewardObjective(REWARD, rewards=source.rewards, guards=bool(guards))
        return partial(_best, source.backend, objective, samples, seed)


def _best(backend: Backend, objective: RewardObjective, samples: int, seed: int, rows: FramedRows) -> Answers:
    untuned = Prompts.none(backend.info.hidden_size)
    made = [generate(backend, untuned, rows, TEMPERATURE, seed * samples + number)[0] for number in range(samples)]
    objective.know_untuned(backend, untuned, rows)
    everything = [answer for answers in made for answer in answers]
    best = objective.worth(rows.rows * samples, everything).reshape(samples, -1).argmax(0)
    return Answers.of_generated([made[sample][row] for row, sample in enumerate(best)])
