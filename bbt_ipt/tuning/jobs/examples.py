"""Examples of good answers: directions are measured from them, and a search weighs those and the learned styles.

The first directions come from a part of the rows, so that others can judge them. Once the dev rows have chosen a
point, its directions are measured again from all the rows.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate

import numpy as np

from bbt_ipt.core.errors import UnusableTask
from bbt_ipt.core.progress import track
from bbt_ipt.subspaces.lora import LoraSubspace
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.directions.measurer import Measurer, can_be_listed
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

Showing = Callable[[FramedRows], LoraSubspace]
"""One way to show the model solved rows, and to measure what that does."""


def begin(trial: ForwardTrial, approximate: bool) -> Opening:
    settings = trial.settings
    rows = trial.measuring
    measurer = styles.measurer_of(trial)
    learned = styles.styles_of(trial, can_do_without=bool(rows))

    # The start: what the rows teach by themselves, shown to the model in one way or in two.
    showings = _showings(measurer, rows) if rows else []
    fits = [_fit(measurer, show, rows) for show in showings if rows]
    search = styles.new_search(trial, [learned, *fits], approximate)
    first = styles.first_point(trial, search, measured_weight=0.0)
    starts = [first + weights for weights in _ways_to_weigh(fits, search.subspace.dim)]
    search.start_at(*starts[: search.budget.left])
    first_dim = learned.dim if learned else 0
    unused = first_dim + np.flatnonzero(search.best[first_dim:] == 0) if search.best.any() else np.zeros(0)

    def is_solved() -> bool:
        return trial.evaluator.objective.is_solved(search.lowest_loss)

    # Its rival: the best mix of learned styles, alone and with what it leaves undone.
    mix = np.zeros(0)
    remaining = None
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
        if every_row is None or not chosen[first_dim:].any():
            return None
        *of_fits, of_remaining = np.split(chosen[first_dim:], np.cumsum([fit.dim for fit in fits]))
        parts: list[LoraSubspace | None] = [
            _fit(measurer, show, every_row) if weights.any() else fit
            for show, fit, weights in zip(showings, fits, of_fits, strict=True)
        ]
        if learned and of_remaining.any():
            parts.append(measurer.errors(every_row, learned.decode(mix[None, :first_dim])))
        else:
            parts.append(remaining)
        return styles.joined(trial, [learned, *parts])

    search.anchor_at_best(_PRIOR)
    course = Course(
        free=np.setdiff1d(free, unused),
        step_size=_STEP,
        rows_per_population=settings.batch_rows,
        dev_checks=styles.DEV_CHECKS,
        patience=_PATIENCE if rows else _PATIENCE_AMONG_ALL_STYLES,
        least_gain=_LEAST_GAIN,
        is_solved=is_solved,
    )
    return Opening(search, course, refit)


def _showings(measurer: Measurer, rows: FramedRows) -> list[Showing]:
    if can_be_listed(rows):
        return [measurer.demonstrations, measurer.listed_demonstrations]
    return [measurer.demonstrations]


def _fit(measurer: Measurer, show: Showing, rows: FramedRows) -> LoraSubspace:
    """What the rows do as demonstrations, and then what mends the errors that are left."""
    with suppress(UnusableTask):  # a chat template that knows no earlier turns
        context = show(rows)
        return context.joined(measurer.errors(rows, context.decode(np.ones((1, context.dim)))))
    return measurer.errors(rows, None)


def _ways_to_weigh(fits: list[LoraSubspace], dim: int) -> list[np.ndarray]:
    """Each fit alone: their mean has a lower loss, and gives worse answers. They have the last of the `dim` numbers."""
    if not fits:
        return [np.zeros(dim)]
    dims = [fit.dim for fit in fits]
    return [np.pad(np.repeat(shares, dims), (dim - sum(dims), 0)) for shares in np.eye(len(fits))]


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
