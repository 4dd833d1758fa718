"""Examples of good answers: directions are measured from them, and a search weighs those and the learned styles.

The first directions come from a part of the rows, so that others can judge them. Once the dev rows have chosen a
point, its directions are measured again from all the rows.
"""

from contextlib import suppress
from itertools import accumulate

import numpy as np

from bbt_ipt.core.errors import UnusableTask
from bbt_ipt.core.progress import track
from bbt_ipt.subspaces.lora import LoraSubspace
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.directions.measurer import Measurer
from bbt_ipt.tuning.jobs import styles
from bbt_ipt.tuning.jobs.opening import Opening
from bbt_ipt.tuning.objectives.likelihood import CrossEntropy
from bbt_ipt.tuning.search.loop import Course
from bbt_ipt.tuning.search.mending import Mended, mend
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import ForwardTrial

_MENDED_ROWS = 4
_MENDED_CHARACTERS = 500
_LATER_ENTRANTS = 16
_SHARE_FOR_THE_OPTIMIZER = 0.2
_PRIOR = 0.05
_STEP = 0.15
_PATIENCE = 24
_PATIENCE_AMONG_ALL_STYLES = 120
"""An optimizer needs some ten populations to find its way in fifty dimensions."""
_LEAST_GAIN = 0.02
"""In nats a token."""


def begin(trial: ForwardTrial, approximate: bool) -> Opening:
    settings, rows = trial.settings, trial.measuring
    measurer = styles.measurer_of(trial)
    learned = styles.styles_of(trial, can_do_without=bool(rows))

    # The start: what the rows teach by themselves.
    measured = _measured(measurer, rows) if rows else []
    search = styles.new_search(trial, [learned, *measured], approximate)
    search.start_at(styles.first_point(trial, search, measured_weight=1.0))

    def is_solved() -> bool:
        return trial.evaluator.objective.is_solved(search.lowest_loss)

    # Its rival: the best mix of learned styles, alone and with what it leaves undone.
    mix, remaining = np.zeros(0), None
    free = np.arange(search.subspace.dim)
    if learned and settings.start == "codes" and not is_solved():
        codes = styles.Codes(search, learned)
        found = _best_mix(trial, search, codes)
        mix = codes.point(found.mix)
        if found.mix:
            search.consider(mix)
        if rows and found.mix and not is_solved():
            remaining = measurer.errors(rows, search.subspace.decode(mix[None]))
            styles.add_directions(search, remaining)
            search.consider(np.pad(mix, (0, remaining.dim), constant_values=1.0))
        if rows:
            free = styles.in_play(search, mix, codes.point(found.runners_up[: styles.RUNNERS_UP]))

    def refit(chosen: np.ndarray) -> LoraSubspace | None:
        every_row = trial.every_row
        first_dim = learned.dim if learned else 0
        of_measured, of_remaining = np.split(chosen[first_dim:], [sum(part.dim for part in measured)])
        if every_row is None or not chosen[first_dim:].any():
            return None
        again = _measured(measurer, every_row) if of_measured.any() else measured
        still = (
            measurer.errors(every_row, learned.decode(mix[None, :first_dim]))
            if learned and of_remaining.any()
            else remaining
        )
        return styles.joined(trial, [learned, *again, still])

    search.anchor_at_best(_PRIOR)
    course = Course(
        free=free,
        step_size=_STEP,
        rows_per_population=settings.batch_rows,
        dev_checks=styles.DEV_CHECKS,
        patience=_PATIENCE if rows else _PATIENCE_AMONG_ALL_STYLES,
        least_gain=_LEAST_GAIN,
        is_solved=is_solved,
    )
    return Opening(search, course, refit)


def _measured(measurer: Measurer, rows: FramedRows) -> list[LoraSubspace]:
    """What the rows do as demonstrations, and then what mends the errors that are left."""
    with suppress(UnusableTask):  # a chat template that knows no earlier turns
        context = measurer.demonstrations(rows)
        return [context, measurer.errors(rows, context.decode(np.ones((1, context.dim))))]
    return [measurer.errors(rows, None)]


def _best_mix(trial: ForwardTrial, search: Search, codes: styles.Codes) -> Mended:
    reserve = round(_SHARE_FOR_THE_OPTIMIZER * trial.settings.budget)
    if type(trial.evaluator.objective) is not CrossEntropy:  # there may be no likelihoods to be had
        race = codes.race(len(trial.evaluator.train), reserve=reserve, seed=trial.settings.seed)
        return Mended(race.run(_LATER_ENTRANTS), race.runners_up)
    first_rows = (trial.every_row or trial.train).chunks(_MENDED_ROWS)[0]
    characters = accumulate(len(row.text) + len(row.outputs[0]) for row in first_rows.rows)
    short_enough = sum(total <= _MENDED_CHARACTERS for total in characters)
    affordable = (search.budget.left - reserve) * len(trial.evaluator.train) * 3 // (4 * len(codes.slots))
    rows = first_rows.take(range(max(1, min(short_enough, affordable))))
    with track("Ranking the learned codes"):
        return mend(codes.slots, lambda mixes: search.losses_by_token(codes.points(mixes), rows, reserve))
