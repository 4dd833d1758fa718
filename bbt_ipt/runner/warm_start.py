"""What a plan takes over from the run that `--init` names."""

from dataclasses import replace

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.progress import log
from bbt_ipt.core.run_settings import RunSettings, warm_start_of
from bbt_ipt.core.settings import NO_SENTENCE_MODEL, default_encoder
from bbt_ipt.store.runs import Run
from bbt_ipt.tasks.shots import is_among
from bbt_ipt.tasks.task import Task

_CARRIED_OVER = ("shots", "max_tokens", "system", "max_new_tokens", "calibrate")


def from_run(earlier: Run, task: Task, settings: RunSettings) -> tuple[Task, RunSettings]:
    record = earlier.record
    if not earlier.trained_on and (record.z or record.prompt_length):
        raise BbtIptError(
            f"{warm_start_of(settings)} does not say which rows it fitted, so they could end up as test rows. "
            "Name the run's own folder, or tune without --init."
        )
    carried = {name: record.config.get(name) for name in _CARRIED_OVER}
    if record.config.get("readout"):
        used = record.sentence_model.info.name if record.sentence_model else NO_SENTENCE_MODEL
        carried["sentence_model"] = None if used == default_encoder() else used
    settings = settings.changed(
        **{name: value for name, value in carried.items() if value and name not in settings.model_fields_set}
    )
    if task.labels and set(task.labels) < set(record.framing.labels):
        lacking = sorted(set(record.framing.labels) - set(task.labels))
        log.warning(
            "%s has no row for %s, which will seldom be predicted. Add the earlier rows.", task.name, listed(lacking)
        )
        task = replace(task, labels=record.framing.labels)
    return _without_spent_tests(task, {*earlier.trained_on, *earlier.chosen_on}), settings


def _without_spent_tests(task: Task, spent: set[str]) -> Task:
    """A row that the earlier run fitted or chose on can't test anything."""
    fresh = tuple(row for row in task.test if not is_among(row, spent))
    if len(fresh) == len(task.test):
        return task
    if not fresh:
        raise BbtIptError("The run to go on from has seen every test row. Add rows, or give other ones with --test.")
    log.info("%d test rows were the earlier run's own, and are trained on instead.", len(task.test) - len(fresh))
    return replace(task, pool=task.pool + tuple(row for row in task.test if is_among(row, spent)), test=fresh)
