"""What decides whether a job is the one that a folder was begun with."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.runner.job import Job
from bbt_ipt.runner.planning import plan_job
from bbt_ipt.runner.reading import backend_for
from bbt_ipt.runner.testing import user_score
from bbt_ipt.store import folders
from bbt_ipt.store.runs import Run, read_run
from bbt_ipt.subspaces.subspace import RANDOM
from bbt_ipt.tasks.task import keys

_KEPT_ON_RESUMING = {"tune", "readout", "start", "budget"}


def config_of(job: Job, compute: Compute) -> dict[str, Any]:
    """All that decides the result. Where it runs does not, so a run may resume elsewhere."""
    task, placement = job.task, compute.placement
    config = job.settings.model_dump() | {
        "task": task.name,
        "rows": files.digest(
            [task.kind, task.metric, task.labels, task.label_words, *map(keys, (task.pool, task.dev, task.test))]
        ),
    }
    return config | (
        {}
        if job.row.needs == "encoder"
        else {
            "model": job.model_begun_as or placement.name(job.default_model),
            "subspace": job.subspace.checksum if job.subspace else RANDOM,
            "init": job.init and job.init.record.checksum,
            "reward_timeout": None,
            "quantize": placement.quantize,
            "revision": placement.revision,
        }
    )


def continued(job: Job, compute: Compute, folder: Path) -> Job:
    """Work goes on as it was begun, whatever the defaults have become since, and wherever its model now is."""
    begun = folders.begun_with(folder)
    if begun.get("method") != job.settings.method or job.row.needs == "encoder":
        return job
    open_names = (_KEPT_ON_RESUMING & set(type(job.asked).model_fields)) - job.asked.model_fields_set
    if job.init or job.asked.get("prompt_length") or job.asked.get("subspace") not in (None, RANDOM):
        open_names -= {"tune"}  # these bring their own kind
    if kept := {name: begun[name] for name in open_names if name in begun and begun[name] != job.settings.get(name)}:
        again = plan_job(job.task, job.asked.changed(**kept), compute.placement, user_code=job.user_code)
        job = replace(job, settings=again.settings, subspace=again.subspace, kind=again.kind)
    is_renamed = begun["model"] != compute.placement.name(job.default_model)
    moved = is_renamed and (info := folders.model_of(folder)) and info.same_weights(backend_for(job, compute).info)
    return replace(job, model_begun_as=begun["model"] if moved else None)


def default_folder(job: Job, compute: Compute, resume: bool) -> Path:
    name = f"{job.task.name}-{job.settings.method.replace(':', '-')}-seed{job.settings.seed}"
    return folders.default_folder(
        Path("runs") / name, lambda at: config_of(continued(job, compute, at), compute), resume
    )


def is_done_in(job: Job, folder: Path) -> bool:
    if not (folder / folders.RUN_RECORD).is_file():
        return False
    return not (job.row.trains_weights and job.keep_weights) or bool(read_run(folder).solution.weights)


def finished(job: Job, folder: Path) -> Run:
    """No digest can tell one of the user's functions from another, so they are called again on the test answers."""
    run = read_run(folder)
    then = run.record.user_score
    now = user_score(job, run.test_predictions) if run.record.rows.test else None
    if then is not None and (now is None or not math.isclose(then, now, abs_tol=1e-9)):
        raise BbtIptError(f"{folder} was finished with another score function or reward. Choose another --out.")
    return run
