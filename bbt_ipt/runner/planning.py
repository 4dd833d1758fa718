"""The first stage of a run: checks the settings against the task and the backend, before any model is loaded."""

from dataclasses import replace
from typing import Any

from bbt_ipt.backends.placement import Placement
from bbt_ipt.core.errors import BbtIptError, UnusableTask
from bbt_ipt.core.progress import log
from bbt_ipt.core.run_settings import ModelSettings, RunSettings, SubspaceSettings
from bbt_ipt.core.settings import DEFAULT_SUBSPACE, check_choice, flag
from bbt_ipt.runner.job import Job
from bbt_ipt.runner.user_code import UserCode
from bbt_ipt.store.runs import Run, read_run
from bbt_ipt.store.subspaces import load_subspace, subspace_of_run
from bbt_ipt.subspaces.subspace import RANDOM, Subspace
from bbt_ipt.tasks.shots import sample_of
from bbt_ipt.tasks.task import Task
from bbt_ipt.tuning.methods import MethodRow, find_method
from bbt_ipt.tuning.objectives import OBJECTIVES


def plan_job(
    task: Task,
    settings: RunSettings,
    placement: Placement,
    *,
    user_code: UserCode | None = None,
    label: str | None = None,
    keep_weights: bool = True,
) -> Job:
    row = find_method(settings.method)
    _check_task(task, settings, row)
    init = read_run(settings.get("init")) if settings.get("init") else None
    if init and not (row.searches or init.record.prompt_length):
        raise BbtIptError(f"{settings.get('init')} is a {init.record.method} run and has no prompt to start from.")
    subspace, defaults = None, dict[str, Any]()
    if isinstance(settings, SubspaceSettings):
        subspace = _subspace_to_search(settings, init)
        defaults["tune"] = _kind(settings, subspace)
    elif isinstance(settings, ModelSettings) and settings.subspace != RANDOM:
        subspace = load_subspace(settings.subspace or DEFAULT_SUBSPACE)
    if isinstance(settings, ModelSettings):
        defaults |= _heads(row, settings, task)
    if hasattr(settings, "budget"):
        defaults["budget"] = settings.budget or row.budgets[defaults.get("tune", "prompt")]
    job = Job(
        task=replace(task, test=sample_of(task.test, settings.test_rows)),
        settings=settings.changed(**defaults),
        asked=settings,
        subspace=subspace,
        init=init,
        user_code=user_code or UserCode(),
        label=label,
        keep_weights=keep_weights,
    )
    _check_backend(job, placement)
    return job


def _check_task(task: Task, settings: RunSettings, row: MethodRow) -> None:
    if row.is_head and task.kind != "classification":
        raise UnusableTask(
            f"The {settings.method.replace('-', ' ')} method classifies, and {task.name} is a {task.kind} task."
        )
    if loss := settings.get("loss"):
        check_choice("loss", loss, OBJECTIVES)
        if row.needs == "gradients" and not OBJECTIVES[loss].has_gradient:
            raise BbtIptError(f"--loss {loss} has no gradient for {settings.method} to follow. Use cma, or another.")
        if task.kind == "generation" and not OBJECTIVES[loss].generation_needs:
            raise UnusableTask(f"The {loss} loss needs wrong answers, and generation has none. Use cross-entropy.")


def _check_backend(job: Job, placement: Placement) -> None:
    settings, row = job.settings, job.row
    if row.needs == "weights" or row.needs == "gradients":
        placement.require(row.needs, f"--optimizer {settings.method}" if row.searches else settings.method)
    if row.needs == "encoder":
        return
    if job.task.kind != "generation":
        placement.require("score", f"A {job.task.kind} task", "Give --kind generation")
    elif row.tunes and (ability := OBJECTIVES[settings.loss].generation_needs):
        placement.require(ability, f"--loss {settings.loss}", "Give --loss metric")
    if settings.readout:
        placement.require("states", "The readout", "Give --no-readout")
    if row.searches:
        placement.require(settings.tune, f"--tune {settings.tune}", "Tune something else")


def _subspace_to_search(settings: SubspaceSettings, init: Run | None) -> Subspace | None:
    """None stands for a random one, or for adapters that are picked once the model is known."""
    name = settings.subspace or (DEFAULT_SUBSPACE if _wanted_kind(settings) == "prompt" else RANDOM)
    if not init:
        return None if name == RANDOM else load_subspace(name)
    if settings.subspace in (None, RANDOM) or (used := init.record.subspace) is None:
        subspace = subspace_of_run(init)
    else:
        subspace = load_subspace(name).with_unit(used.unit)
    if (init.record.subspace and init.record.subspace.checksum != subspace.checksum) or (
        settings.subspace == RANDOM != subspace.checksum
    ):
        raise BbtIptError(f"{settings.init} was tuned in another subspace than {name}. Leave out --subspace.")
    return subspace


def _wanted_kind(settings: SubspaceSettings) -> str:
    return settings.tune or ("prompt" if settings.prompt_length else "adapter")


def _kind(settings: SubspaceSettings, subspace: Subspace | None) -> str:
    tune = subspace.kind if subspace else _wanted_kind(settings)
    if settings.tune not in (None, tune):
        raise BbtIptError(
            f"--tune is {settings.tune}, but {settings.subspace or settings.init} is of {tune}s. Leave one out."
        )
    if tune == "adapter" and settings.prompt_length:
        raise BbtIptError("An adapter has no --prompt-length. Leave it out, or use --tune prompt.")
    if settings.layers and (tune == "prompt" or settings.init or settings.subspace not in (None, RANDOM)):
        raise BbtIptError("--layers shapes a random adapter subspace. Use it with --tune adapter --subspace random.")
    if subspace and settings.subspace:
        check_shape(subspace, settings)
    return tune


def check_shape(subspace: Subspace, settings: RunSettings) -> None:
    for name in ("dim", "prompt_length"):
        wanted, actual = getattr(settings, name), getattr(subspace, name)
        if wanted not in (None, actual):
            raise BbtIptError(
                f"{flag(name)} is {wanted}, but the subspace {subspace.name} has {actual}. "
                "Leave it out, use --subspace random, or learn another with `bbt-ipt msf`."
            )


def _heads(row: MethodRow, settings: ModelSettings, task: Task) -> dict[str, bool]:
    calibrate = settings.calibrate if row.calibrates is None else row.calibrates
    readout = settings.readout if row.reads_out is None else row.reads_out
    if calibrate and task.kind != "classification":
        log.info("Calibration needs a fixed set of labels, so %s goes without.", task.name)
    if readout and task.kind != "classification":
        log.warning("The readout needs a fixed set of labels, so %s goes without.", task.name)
    readout = calibrate is not False if readout is None else readout
    return {"calibrate": calibrate is not False, "readout": readout and task.kind == "classification"}
