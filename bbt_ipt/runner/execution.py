"""Runs a planned job through its stages: read, search, readout, test and save."""

from pathlib import Path

from threadpoolctl import threadpool_limits

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.memory import PeakMemory
from bbt_ipt.core.progress import log
from bbt_ipt.runner import ladder, reading, recording, resuming, testing
from bbt_ipt.runner.job import Job
from bbt_ipt.store import folders
from bbt_ipt.store.runs import Run, read_run


def run_in_folder(job: Job, compute: Compute, folder: Path, resume: bool) -> Run:
    config = resuming.config_of(job, compute)
    folders.check_usable(folder, config, resume)
    if resuming.is_done_in(job, folder) and not (folder / folders.WORK).exists():
        return resuming.finished(job, folder)
    with folders.working_in(folder, config, resume) as work:
        if not resuming.is_done_in(job, folder):
            execute(job, compute, work).write(folder)
    return read_run(folder)


def execute(job: Job, compute: Compute, work: Path | None = None) -> Run:
    shots = reading.draw(job)
    if not shots.dev and job.row.uses_dev:
        log.info("%s has too few rows for a dev set, so the result is chosen on its training rows.", job.task.name)
    # numpy's own thread pool would fight torch's for the cores, over matrices too small to need it.
    with PeakMemory() as memory, threadpool_limits({"libscipy_openblas": 1}):
        read = reading.read(job, shots, compute, work)
        fit = job.row.method().fit(read.trial)
        rungs = ladder.read_out(job, read, fit, compute)
        cost = read.trial.meter.cost
        cost.search_seconds = round(read.trial.meter.seconds, 2)
        tested = (
            testing.run_on_test_rows(rungs.predictors, job.task, read.dev.framing, job.user_code.rewards)
            if job.task.test
            else {}
        )
        cost.seconds = round(read.trial.meter.seconds, 2)
        figures = testing.test_figures(tested, job.task) | testing.against_msf(read, fit, job.task)
        figures |= testing.of_generation(job, rungs.predictors, read.dev.framing, tested)
    cost.peak_memory_mb = memory.megabytes()
    if work and read.journal:
        folders.set_aside(work, read.journal.unread)
    return recording.run_of(job, shots, read, fit, rungs, tested, figures, compute.placement.row.place)
