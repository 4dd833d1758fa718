"""A reward: whole styles are raced, directions to better answers are measured, and a search weighs them all."""

import math

import numpy as np

from bbt_ipt.tuning.directions.from_drafts import Imitator
from bbt_ipt.tuning.jobs import styles
from bbt_ipt.tuning.jobs.opening import Opening
from bbt_ipt.tuning.search.loop import Course
from bbt_ipt.tuning.trial import ForwardTrial

_SHARE_FOR_THE_OPTIMIZER = 0.1
_PATIENCE = 250
"""In answers. After a race, an optimizer that has found nothing by then seldom does."""
_WISHING_ROWS = 32
_BUDGET_PER_WISHING_ROW = 8


def begin(trial: ForwardTrial, approximate: bool) -> Opening:
    settings, objective = trial.settings, trial.evaluator.objective
    measurer = styles.measurer_of(trial)
    learned = styles.styles_of(trial, can_do_without=False)

    wished = None
    wishing_rows = min(_WISHING_ROWS, len(trial.train), settings.budget // _BUDGET_PER_WISHING_ROW)
    if settings.wish and wishing_rows:
        wished = measurer.wish(trial.train.take(range(wishing_rows)), settings.wish)

    search = styles.new_search(trial, [learned, wished], approximate)
    search.start_at(styles.first_point(trial, search, measured_weight=0.0))

    def is_solved() -> bool:
        return objective.is_solved(search.lowest_loss)

    def has_a_reward_never_moved() -> bool:
        return any(value <= 0 for value in objective.unmoved().values())

    free, patience = np.arange(search.subspace.dim), math.inf
    if learned and settings.start == "codes" and not is_solved():
        reserve = round(_SHARE_FOR_THE_OPTIMIZER * settings.budget)
        race = styles.StyleRace(search, learned, wished.dim if wished else 0, reserve=reserve, seed=settings.seed)
        winner, runners_up = race.winner(is_solved), race.runners_up()
        search.consider(winner)
        if settings.measure:
            Imitator(trial, search, measurer).run()
        while race.gambles(has_a_reward_never_moved):
            search.consider(race.winner(is_solved))
        free, patience = styles.in_play(search, winner, runners_up), _PATIENCE

    course = Course(
        free=free,
        step_size=styles.STEP,
        rows_per_population=settings.batch_rows or styles.ANSWERED_ROWS,
        dev_checks=styles.DEV_CHECKS,
        patience=patience,
        is_solved=is_solved,
    )
    return Opening(search, course)
