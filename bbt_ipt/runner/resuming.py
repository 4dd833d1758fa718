"""What decides whether a plan is the one that a folder was begun with."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.runner.evaluate import user_score
from bbt_ipt.runner.plan import Plan
from bbt_ipt.runner.planning import make_plan
from bbt_ipt.runner.prepare import backend_for
from bbt_ipt.store import folders, migration
from bbt_ipt.store.runs import PREDICTIONS, TENSORS, Run, read_run
from bbt_ipt.subspaces.subspace import RANDOM
from bbt_ipt.tasks.task import keys

_KEPT_ON_RESUMING = {"tune", "readout", "start", "budget", "minutes"}
_LIMITS = ("budget", "minutes")


def config_of(plan: Plan, compute: Compute) -> dict[str, Any]:
    """All that decides the result. Where it runs does not, so a run may resume elsewhere."""
    task = plan.task
    placement = compute.placement
    config = plan.settings.model_dump() | {
        "task": task.name,
        "rows": files.digest(
            [task.kind, task.metric, task.labels, task.label_words, *map(keys, (task.pool, task.dev, task.test))]
            + ([task.prompt] if task.prompt else [])
        ),
    }
    return config | (
        {}
        if plan.row.needs == "encoder"
        else {
            "model": plan.model_begun_as or placement.name(plan.default_model),
            "subspace_checksum": plan.subspace.checksum if plan.subspace else RANDOM,
            "init": plan.init and plan.init.record.checksum,
            "reward_timeout": None,
            "quantize": placement.quantize,
            "revision": placement.revision,
        }
    )


def continued(plan: Plan, compute: Compute, folder: Path) -> Plan:
    """Work goes on as it was begun, whatever the defaults have become since, and wherever its model now is."""
    begun = folders.begun_with(folder)
    if begun.get("method") != plan.settings.method or plan.row.needs == "encoder":
        return plan
    kept_names = _KEPT_ON_RESUMING | migration.changed_defaults(begun)
    open_names = (kept_names & set(type(plan.asked).model_fields)) - plan.asked.model_fields_set
    asked = plan.asked.model_dump()
    now = plan.settings.model_dump()
    if plan.init or asked.get("prompt_length") or asked.get("subspace") not in (None, RANDOM):
        open_names -= {"tune"}  # these bring their own kind
    kept = {name: begun[name] for name in open_names if name in begun and begun[name] != now.get(name)}
    if kept:
        again = make_plan(plan.task, plan.asked.changed(**kept), compute.placement, user_code=plan.user_code)
        plan = replace(plan, settings=again.settings, subspace=again.subspace, kind=again.kind)
    is_renamed = begun["model"] != compute.placement.name(plan.default_model)
    moved = is_renamed and (info := folders.model_of(folder)) and info.same_weights(backend_for(plan, compute).info)
    return replace(plan, model_begun_as=begun["model"] if moved else None)


def with_other_limits(plan: Plan, compute: Compute, folder: Path) -> None:
    """A search may go on with another budget or another limit of time. All else must be as it was."""
    begun = folders.begun_with(folder)
    config = config_of(plan, compute)
    limits = {name: config[name] for name in _LIMITS if name in config and config[name] != begun.get(name)}
    if begun and limits and plan.row.searches and not plan.row.needs_model:
        folders.check_usable(folder, _without_limits(config), resume=True)
        folders.reopen(folder, limits, (folders.RUN_RECORD, TENSORS, PREDICTIONS))


def _without_limits(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in _LIMITS}


def note_subspace(folder: Path, run: Run) -> None:
    """Which one a search takes by default is known only once the model is loaded."""
    if run.record.subspace:
        files.write_json(folder / folders.CONFIG, folders.begun_with(folder) | {"subspace": run.record.subspace.name})


def default_folder(plan: Plan, compute: Compute, resume: bool) -> Path:
    name = f"{plan.task.name}-{plan.settings.method.replace(':', '-')}-seed{plan.settings.seed}"

    def config_at(folder: Path) -> dict[str, Any]:
        config = config_of(continued(plan, compute, folder), compute)
        return _without_limits(config) if folders.is_unfinished(folder) else config

    return folders.default_folder(Path("runs") / name, config_at, resume)


def is_done_in(plan: Plan, folder: Path) -> bool:
    if not (folder / folders.RUN_RECORD).is_file():
        return False
    return not (plan.row.trains_weights and plan.keep_weights) or bool(read_run(folder).solution.weights)


def finished(plan: Plan, folder: Path) -> Run:
    """A digest misses what a function reads from elsewhere, so it is also called again on the test answers."""
    run = read_run(folder)
    then = run.record.user_score
    now = user_score(plan, run.test_as_written or run.test_predictions) if run.record.rows.test else None
    rewards = plan.user_code.rewards
    is_mended = rewards and run.record.reward_digest not in (None, rewards.digest)
    if is_mended or (then is not None and (now is None or not math.isclose(then, now, abs_tol=1e-9))):
        raise BbtIptError(f"{folder} was finished with another score function or reward. Choose another --out.")
    return run
