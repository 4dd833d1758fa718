"""Examples of good answers: directions are measured from them, and a search weighs those and the learned styles."""

from contextlib import suppress

import numpy as np

from bbt_ipt.core.errors import UnusableTask
from bbt_ipt.tuning.jobs import styles
from bbt_ipt.tuning.jobs.opening import Opening
from bbt_ipt.tuning.search.loop import Course
from bbt_ipt.tuning.trial import ForwardTrial

_LATER_ENTRANTS = 16
"""A likelihood shows at once which codes are of no use."""
_SHARE_FOR_THE_OPTIMIZER = 0.4


def begin(trial: ForwardTrial, approximate: bool) -> Opening:
    settings, rows = trial.settings, trial.measuring
    measurer = styles.measurer_of(trial)
    learned = styles.styles_of(trial, can_do_without=bool(rows))

    context = errors = None
    if rows:
        with suppress(UnusableTask):  # a chat template that knows no earlier turns
            context = measurer.demonstrations(rows)
        errors = measurer.errors(rows, context.decode(np.ones((1, context.dim))) if context else None)

    search = styles.new_search(trial, [learned, context, errors], approximate)
    search.start_at(styles.first_point(trial, search, measured_weight=1.0))

    def is_solved() -> bool:
        return trial.evaluator.objective.is_solved(search.lowest_loss)

    free = np.arange(search.subspace.dim)
    if learned and settings.start == "codes" and not is_solved():
        reserve = round(_SHARE_FOR_THE_OPTIMIZER * settings.budget)
        race = styles.StyleRace(search, learned, context.dim if context else 0, reserve=reserve, seed=settings.seed)
        winner = race.winner(is_solved, _LATER_ENTRANTS)
        if rows and winner[: learned.dim].any():  # what the codes leave undone
            remaining = measurer.errors(rows, search.subspace.decode(winner[None]))
            styles.add_directions(search, remaining)
            winner = np.pad(winner, (0, remaining.dim), constant_values=1.0)
        search.consider(winner)
        free = styles.in_play(search, winner, race.runners_up())

    course = Course(
        free=free,
        step_size=styles.STEP,
        rows_per_population=settings.batch_rows,
        dev_checks=styles.DEV_CHECKS,
        is_solved=is_solved,
    )
    return Opening(search, course)
