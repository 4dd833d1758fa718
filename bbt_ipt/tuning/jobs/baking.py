"""A system prompt: the model under it is the teacher, and the same model without it the student.

By now the model has written questions about the prompt, and the teacher has answered them (`tuning/baking`).
Directions are measured from most of those: first from the teacher's states, and then from the words that the student
still gets wrong. A search weighs them for the least KL on the other questions.
"""

from contextlib import suppress

import numpy as np

from bbt_ipt.core.progress import track
from bbt_ipt.subspaces.lora import LoraSubspace
from bbt_ipt.tuning.jobs import styles
from bbt_ipt.tuning.jobs.opening import Opening
from bbt_ipt.tuning.search.budget import OutOfBudget
from bbt_ipt.tuning.search.loop import Course
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import ForwardTrial

_LAYER_GROUPS = 5
_STEP = 0.05
"""The layers mend each other's errors, so a longer step only undoes the fit."""
_STYLES_DOSE = 0.2
_PATIENCE = 20
_LEAST_GAIN = 0.02
"""As a share of the start's KL."""


def begin(trial: ForwardTrial, approximate: bool) -> Opening:
    assert trial.measuring
    learned = styles.styles_of(trial, can_do_without=True)
    measurer = styles.measurer_of(trial)
    context = measurer.system_prompt(trial.measuring, _LAYER_GROUPS)
    errors = measurer.errors(trial.measuring, context.decode(np.ones((1, context.dim))))
    search = styles.new_search(trial, [learned, context, errors], approximate)
    search.start_at(styles.first_point(trial, search, measured_weight=1.0))
    helpful = _helpful_styles(search, learned) if learned and trial.settings.start == "codes" else np.zeros(0)
    search.anchor_at_best(0.0)
    # The errors' directions bring names and numbers right, which the KL hardly sees. So the search may not undo them.
    in_play = styles.in_play(search, helpful)
    course = Course(
        free=in_play[: -errors.dim],
        step_size=_STEP,
        rows_per_population=trial.settings.batch_rows,
        dev_checks=1,
        patience=_PATIENCE,
        least_gain=_LEAST_GAIN * search.lowest_loss,
        is_solved=lambda: trial.evaluator.objective.is_solved(search.lowest_loss),
    )
    return Opening(search, course)


def _helpful_styles(search: Search, learned: LoraSubspace) -> np.ndarray:
    """Where those lie of which a little brings the student closest to the teacher, on one short row."""
    codes = styles.Codes(search, learned)
    doses = np.array([codes.point([code]) for code in range(len(codes.slots))]) * _STYLES_DOSE
    shortest = int(np.argmin([len(row.text) + len(row.outputs[0]) for row in search.evaluator.train.rows]))
    with suppress(OutOfBudget), track("Ranking the learned codes"):
        losses = search.losses_by_row(search.best + doses, [shortest], reserve=search.budget.total // 2)
        return codes.point(losses.flatten().argsort()[: styles.RUNNERS_UP])
    return np.zeros(0)
