"""The first stage of a run: checks the settings against the task and the backend, before any model is loaded."""

from dataclasses import replace
from typing import Any, cast

from bbt_ipt.backends import Ability
from bbt_ipt.backends.placement import Placement
from bbt_ipt.core.adaptation import Loras
from bbt_ipt.core.errors import BbtIptError, UnusableTask
from bbt_ipt.core.limits import MOST_TEXT_TOKENS
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Generated
from bbt_ipt.core.run_settings import (
    NOT_FOR_BAKING,
    BestOfNSettings,
    Budgeted,
    ModelSettings,
    RunSettings,
    SubspaceSettings,
    TuningSettings,
    WeightSettings,
    warm_start_of,
)
from bbt_ipt.core.settings import CHAT_MODEL, DEFAULT_SUBSPACE, check_choice, flag
from bbt_ipt.measures.metrics import RECOVERED, REWARD
from bbt_ipt.runner import warm_start
from bbt_ipt.runner.plan import Plan
from bbt_ipt.runner.user_code import UserCode
from bbt_ipt.store.runs import Run, read_run
from bbt_ipt.store.subspaces import load_subspace, shipped_styles, subspace_of_run
from bbt_ipt.subspaces.lora import MEASURED
from bbt_ipt.subspaces.subspace import RANDOM, Subspace
from bbt_ipt.tasks.shots import sample_of
from bbt_ipt.tasks.task import Task
from bbt_ipt.tuning.methods import REWARD_BUDGET, MethodRow, find_method
from bbt_ipt.tuning.methods.best_of_n import SAMPLES
from bbt_ipt.tuning.objectives import OBJECTIVES
from bbt_ipt.tuning.rewards.calling import Rewards

_BAKING_BUDGET = 40
_DISTILLING = {"batch_rows": 4, "steps": 80}
"""For baking by backprop: about three passes over a prompt's rows."""
_TRIAL_ANSWER = "This is a trial answer."


def make_plan(
    task: Task,
    settings: RunSettings,
    placement: Placement,
    *,
    user_code: UserCode | None = None,
    label: str | None = None,
    keep_weights: bool = True,
) -> Plan:
    row = find_method(settings.method)
    user_code = user_code or UserCode()
    _check_task(task, settings, row, user_code)
    if task.prompt:
        _check_baking(settings, placement)
    earlier = warm_start_of(settings)
    init = read_run(earlier) if earlier else None
    if init and not (row.searches or init.record.prompt_length):
        raise BbtIptError(f"{earlier} is a {init.record.method} run and has no prompt to start from.")
    asked = settings
    if init:
        task, settings = warm_start.from_run(init, task, settings)
    task = replace(task, test=sample_of(task.test, settings.test_rows))
    subspace = None
    kind = None
    defaults = dict[str, Any]()
    if isinstance(settings, SubspaceSettings):
        subspace = _subspace_to_search(settings, init) or _for_a_text_server(task, settings, placement)
        kind = _kind(task, settings, subspace, init)
        defaults = _for_a_search(task, settings, kind, placement)
    elif isinstance(settings, ModelSettings) and not settings.subspace and placement.row.only_text:
        subspace = _for_a_text_server(task, settings, placement)
    elif (
        isinstance(settings, ModelSettings) and settings.subspace != RANDOM and (settings.subspace or not task.is_chat)
    ):
        subspace = load_subspace(settings.subspace or DEFAULT_SUBSPACE)
    if isinstance(settings, ModelSettings):
        defaults |= _heads(row, settings, task)
        if task.kind == "generation":  # an export reads a prompt whole, and learns from as many rows as there are
            whole = {"max_tokens": MOST_TEXT_TOKENS, "shots": "all"}
            defaults |= {name: value for name, value in whole.items() if name not in settings.model_fields_set}
    if task.prompt and isinstance(settings, WeightSettings):
        defaults |= {name: getattr(settings, name) or value for name, value in _DISTILLING.items()}
    if isinstance(settings, BestOfNSettings):
        by_budget = settings.budget and max(1, settings.budget // max(1, len(task.test)))
        defaults["samples"] = settings.samples or by_budget or SAMPLES
    elif isinstance(settings, Budgeted):
        defaults["budget"] = settings.budget or _usual_budget(task, row, kind)
    if user_code.rewards:
        user_code = user_code._replace(rewards=_tried(replace(user_code.rewards, places=task.places), task))
    plan = Plan(
        task=task,
        settings=settings.changed(**defaults),
        asked=asked,
        subspace=subspace,
        kind=kind,
        init=init,
        user_code=user_code,
        label=label,
        keep_weights=keep_weights,
    )
    _check_backend(plan, placement)
    return plan


def _usual_budget(task: Task, row: MethodRow, kind: str | None) -> int:
    by_metric = {REWARD: REWARD_BUDGET, RECOVERED: _BAKING_BUDGET}
    return by_metric.get(task.metric) or row.budgets[kind or "prompt"]


def _check_baking(settings: RunSettings, placement: Placement) -> None:
    given = settings.model_dump(exclude_unset=True)
    unusable = [name for name in NOT_FOR_BAKING if given.get(name) is not None]
    if unusable:
        raise BbtIptError(f"{flag(unusable[0])} has no meaning when a prompt is baked. Leave it out.")
    if given.get("measure") is False or given.get("tune") == "prompt" or settings.method == "bbt":
        raise BbtIptError("A prompt is baked into measured directions of a LoRA. Leave out --no-measure and --tune.")
    placement.require("measure", "Baking", "Export the run to such a server afterwards")


def _check_task(task: Task, settings: RunSettings, row: MethodRow, user_code: UserCode) -> None:
    if user_code.rewards and (row.rewards == "never" or user_code.metric or "loss" in settings.model_fields_set):
        what = settings.method if row.rewards == "never" else "--loss or a score function"
        raise BbtIptError(f"{what} needs reference answers, and a reward has none. Use ist, or --method grpo.")
    if row.rewards == "only" and not user_code.rewards:
        raise BbtIptError(f"{settings.method} works from a reward. Give one with --reward.")
    if row.is_head and task.kind != "classification":
        raise UnusableTask(
            f"The {settings.method.replace('-', ' ')} method classifies, and {task.name} is a {task.kind} task."
        )
    if isinstance(settings, TuningSettings):
        loss = settings.loss
        check_choice("loss", loss, OBJECTIVES)
        if row.needs == "gradients" and not OBJECTIVES[loss].has_gradient:
            raise BbtIptError(f"--loss {loss} has no gradient for {settings.method} to follow. Use cma, or another.")
        if task.kind == "generation" and not OBJECTIVES[loss].generation_needs:
            raise UnusableTask(f"The {loss} loss needs wrong answers, and generation has none. Use cross-entropy.")


def _tried(rewards: Rewards, task: Task) -> Rewards:
    """A reward that can't be called says so before any model is loaded."""
    rewards.apart(task.pool[:2], [Generated.of_text(_TRIAL_ANSWER)] * len(task.pool[:2]))
    return rewards


def _for_a_search(task: Task, settings: SubspaceSettings, kind: str, placement: Placement) -> dict[str, Any]:
    in_styles = kind == "lora" and task.kind == "generation"
    has_answers = task.metric != REWARD
    defaults = {
        "tune": "adapter" if kind == "lora" and settings.tune != "lora" else kind,
        "start": settings.start or ("codes" if in_styles else "centre"),
        "measure": in_styles and (placement.can("measure") if settings.measure is None else settings.measure),
    }
    if settings.wish and not in_styles:
        raise BbtIptError("--wish measures directions for a LoRA. Leave out --tune and --subspace.")
    lacks_likelihoods = has_answers and not placement.can("score") and "loss" not in settings.model_fields_set
    return defaults | ({"loss": "metric"} if lacks_likelihoods else {})


def _check_backend(plan: Plan, placement: Placement) -> None:
    settings = plan.settings
    row = plan.row
    if row.needs == "weights" or row.needs == "gradients":
        placement.require(row.needs, f"--optimizer {settings.method}" if row.searches else settings.method)
    if row.needs == "encoder":
        return
    if plan.task.kind != "generation":
        placement.require("score", f"A {plan.task.kind} task", "Give --kind generation")
    elif row.tunes and not plan.user_code.rewards and (ability := OBJECTIVES[settings.loss].generation_needs):
        placement.require(ability, f"--loss {settings.loss}", "Give --loss metric")
    if settings.readout:
        placement.require("states", "The readout", "Give --no-readout")
    if row.searches:
        placement.require(cast(Ability, plan.kind), f"--tune {settings.tune}", "Tune a LoRA subspace")
    if row.searches and (settings.measure or settings.wish or (plan.kind == "lora" and settings.subspace == RANDOM)):
        placement.require("measure", "--measure, --wish or a random subspace", "Leave those out")


def _subspace_to_search(settings: SubspaceSettings, init: Run | None) -> Subspace | None:
    """None stands for a random one, or for adapters that are picked once the model is known."""
    name = settings.subspace or (DEFAULT_SUBSPACE if _wanted_kind(settings) == "prompt" else RANDOM)
    if not init:
        return None if name == RANDOM else load_subspace(name)
    if (
        isinstance(init.solution.adaptation, Loras)
        and init.record.subspace
        and init.record.subspace.checksum in (RANDOM, MEASURED)
    ):
        return None  # it is measured again
    if settings.subspace in (None, RANDOM) or (used := init.record.subspace) is None:
        subspace = subspace_of_run(init)
    else:
        subspace = load_subspace(name).with_unit(used.unit)
    if (init.record.subspace and init.record.subspace.checksum != subspace.checksum) or (
        settings.subspace == RANDOM != subspace.checksum
    ):
        raise BbtIptError(f"{settings.init} was tuned in another subspace than {name}. Leave out --subspace.")
    return subspace


def _for_a_text_server(task: Task, settings: ModelSettings, placement: Placement) -> Subspace | None:
    """The shipped one, which also stands in for the server's description of its model."""
    if not placement.row.only_text or task.kind != "generation" or settings.subspace or warm_start_of(settings):
        return None
    if isinstance(settings, SubspaceSettings) and settings.tune == "prompt":
        return None
    return shipped_styles(placement.name(CHAT_MODEL))


def _wanted_kind(settings: SubspaceSettings) -> str:
    return settings.tune or ("prompt" if settings.prompt_length else "adapter")


def _kind(task: Task, settings: SubspaceSettings, subspace: Subspace | None, init: Run | None) -> str:
    tune = subspace.kind if subspace else "lora" if init else _wanted_kind(settings)
    if tune == "adapter" and task.kind == "generation" and not (subspace or settings.layers):
        tune = "lora"
    if settings.tune not in (None, tune) and (settings.tune, tune) != ("adapter", "lora"):
        raise BbtIptError(
            f"--tune is {settings.tune}, but {settings.subspace or settings.init} is of {tune}s. Leave one out."
        )
    if tune != "prompt" and settings.prompt_length:
        raise BbtIptError("An adapter has no --prompt-length. Leave it out, or use --tune prompt.")
    if settings.layers and (tune != "adapter" or settings.init or settings.subspace not in (None, RANDOM)):
        raise BbtIptError("--layers shapes a random adapter subspace. Use it with --tune adapter --subspace random.")
    if subspace and settings.subspace:
        check_shape(subspace, settings)
    return tune


def check_shape(subspace: Subspace, settings: RunSettings) -> None:
    for name in ("dim", "prompt_length"):
        wanted = getattr(settings, name)
        actual = getattr(subspace, name)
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
    if calibrate is None:
        calibrate = row.calibrates_by_default
    return {"calibrate": calibrate, "readout": readout and task.kind == "classification"}
