"""Runs a plan through its stages: prepare, search, readout, evaluate and record."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.memory import PeakMemory
from bbt_ipt.core.progress import log
from bbt_ipt.runner import baking, evaluate, ladder, prepare, record, resuming
from bbt_ipt.runner.plan import Plan
from bbt_ipt.store import folders
from bbt_ipt.store.runs import Run, read_run
from bbt_ipt.tasks.shots import Shots


def run_in_folder(plan: Plan, compute: Compute, folder: Path, resume: bool) -> Run:
    config = resuming.config_of(plan, compute)
    folders.check_usable(folder, config, resume)
    if resuming.is_done_in(plan, folder) and not (folder / folders.WORK).exists():
        return resuming.finished(plan, folder)
    with folders.working_in(folder, config, resume) as work:
        if not resuming.is_done_in(plan, folder):
            run = execute(plan, compute, work)
            resuming.note_subspace(folder, run)
            run.write(folder)
    return read_run(folder)


def execute(plan: Plan, compute: Compute, work: Path | None = None) -> Run:
    # numpy's own thread pool would fight torch's for the cores, over matrices too small to need it.
    with PeakMemory() as memory, threadpool_limits({"libscipy_openblas": 1}):
        written = baking.write_rows(plan, compute, work) if plan.task.prompt else None
        plan, shots = (written.plan, written.shots) if written else (plan, _drawn(plan))
        prepared = prepare.prepare(plan, shots, compute, work, written.meter if written else None)
        fit = plan.row.method().fit(prepared.trial)
        rungs = ladder.read_out(plan, prepared, fit, compute)
        prepared.trial.meter.end_search()

        framing = prepared.dev.framing
        baked = None
        figures = dict[str, Any]()
        if written:
            tested, baked, figures["tokens_saved"] = baking.judge_against_the_teacher(written, prepared, fit, compute)
        else:
            tested = evaluate.run_on_test_rows(rungs.predictors, plan.task, framing, plan.user_code.rewards)
        figures |= evaluate.test_figures(tested, plan.task)
        figures |= evaluate.against_msf(prepared, fit, plan.task)
        figures |= evaluate.of_generation(plan, rungs.predictors, framing, tested)
    prepared.trial.meter.end_run(memory.megabytes(), memory.own_megabytes())
    if work and prepared.journal:
        folders.set_aside(work, prepared.journal.unread)
    run = record.run_of(plan, shots, prepared, fit, rungs, tested, figures, compute.placement.row.place)
    return replace(run, baked=baked)


def _drawn(plan: Plan) -> Shots:
    shots = prepare.draw(plan)
    if not shots.dev and plan.row.uses_dev:
        log.info("%s has too few rows for a dev set, so the result is chosen on its training rows.", plan.task.name)
    return shots
