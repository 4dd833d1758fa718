"""A reward: the model's own answers are mended. If that is not enough, styles are raced and more is measured.

Once the reward is met, the search goes on for the point that meets it with the least harm.
"""

import math
from contextlib import suppress

import numpy as np

from bbt_ipt.measures.selection import chosen
from bbt_ipt.tuning.directions.from_drafts import Imitator
from bbt_ipt.tuning.directions.measurer import Measurer
from bbt_ipt.tuning.jobs import styles
from bbt_ipt.tuning.jobs.opening import Opening
from bbt_ipt.tuning.objectives.reward import RewardObjective
from bbt_ipt.tuning.search.budget import OutOfBudget
from bbt_ipt.tuning.search.loop import Course
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import ForwardTrial

_SHARE_FOR_THE_OPTIMIZER = 0.1
_PATIENCE = 120
"""In answers. After a race, an optimizer that has found nothing by then seldom does."""
_LEAST_GAIN = 0.01
_WISHING_ROWS = 32
_BUDGET_PER_WISHING_ROW = 8
_STRENGTHS = (0.6, 0.8, 1.0, 1.2)
_ROWS_FOR_A_STRENGTH = 8


def begin(trial: ForwardTrial, approximate: bool) -> Opening:
    settings = trial.settings
    objective = trial.evaluator.objective
    assert isinstance(objective, RewardObjective)
    measurer = styles.measurer_of(trial)
    learned = styles.styles_of(trial, can_do_without=bool(settings.measure))
    prompts = sum(bool(row.columns) for row in trial.evaluator.train.rows)  # ordinary questions come after them

    search = styles.new_search(trial, [learned], approximate)
    search.prior_weight = 0.0  # starts compete on their answers alone, however many numbers each takes
    search.start_at(styles.first_point(trial, search, measured_weight=0.0))
    imitator = Imitator(trial, search, measurer, prompts)

    def is_solved() -> bool:
        return objective.is_solved(search.lowest_loss)

    finds_a_start = settings.start == "codes" and not is_solved()
    if finds_a_start and settings.measure:
        imitator.mend_the_untuned()
    needs_more = not objective.is_nearly_met
    wished = _add_the_wish(trial, search, measurer, prompts) if needs_more else 0

    free = np.arange(search.subspace.dim)
    patience = math.inf
    start_check = 0
    if finds_a_start:
        race = None
        runners_up = np.zeros(0)
        if learned and needs_more:
            codes = styles.Codes(search, learned, wished)
            race = codes.race(prompts, reserve=round(_SHARE_FOR_THE_OPTIMIZER * settings.budget), seed=settings.seed)
            search.consider(codes.point(race.run(None, lambda: objective.is_met)))
            runners_up = codes.point([*race.best, *race.runners_up[: styles.RUNNERS_UP]])
        elif wished:
            search.consider(np.pad(np.ones(wished), (search.subspace.dim - wished, 0)))
        if settings.measure and needs_more:
            imitator.run()
        while race and race.gamble(lambda: bool(objective.unmoved())):
            search.consider(codes.point(race.run(None, lambda: objective.is_met)))
        start_check = chosen(search.history)
        if search.best.any() and not is_solved():
            _try_other_strengths(search, prompts)
        free = styles.in_play(search, runners_up)
        patience = _PATIENCE
    search.anchor_at_best(styles.PRIOR)
    course = Course(
        free=free,
        step_size=styles.STEP,
        rows_per_population=settings.batch_rows or styles.ANSWERED_ROWS,
        dev_checks=styles.DEV_CHECKS,
        patience=patience,
        least_gain=_LEAST_GAIN,
        is_solved=is_solved,
    )
    return Opening(search, course, start_check=start_check)


def _add_the_wish(trial: ForwardTrial, search: Search, measurer: Measurer, prompts: int) -> int:
    """Measures what saying the wish does. Gives how many numbers that adds to the subspace."""
    settings = trial.settings
    rows = min(_WISHING_ROWS, prompts, search.budget.left // _BUDGET_PER_WISHING_ROW)
    if not (settings.wish and rows > 0):
        return 0
    wished = measurer.wish(trial.train.take(range(rows)), settings.wish)
    styles.add_directions(search, wished)
    return wished.dim


def _try_other_strengths(search: Search, prompts: int) -> None:
    """A weaker dose often passes as well and harms less. No optimizer's random step would scale every part at once."""
    points = np.outer(_STRENGTHS, search.best)
    rows = [*range(min(prompts, _ROWS_FOR_A_STRENGTH)), *range(prompts, len(search.evaluator.train))]
    with suppress(OutOfBudget):
        search.consider(points[search.losses_by_row(points, rows).mean((1, 2)).argmin()])
