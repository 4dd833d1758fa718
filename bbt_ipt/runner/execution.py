"""Runs a job: draws the shots, calls its method, and only then looks at the test rows."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core import files
from bbt_ipt.core.memory import PeakMemory
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Cost
from bbt_ipt.core.versions import versions
from bbt_ipt.measures.calibration import confidence_quantiles
from bbt_ipt.measures.selection import chosen
from bbt_ipt.runner.bounding import bounded
from bbt_ipt.runner.job import Job
from bbt_ipt.runner.ladder import rungs
from bbt_ipt.runner.preparing import fit_untuned_readout, prepare_trial, readout_encoder
from bbt_ipt.runner.testing import AgainstMsf, Tested, against_msf, result_of, run_on_test_rows, test_figures
from bbt_ipt.store import folders
from bbt_ipt.store.run_record import RowCounts, RunRecord, SubspaceUsed
from bbt_ipt.store.runs import Run, read_run
from bbt_ipt.tasks.shots import Shots, row_id
from bbt_ipt.tasks.task import Task
from bbt_ipt.tuning.trial import EncoderTrial, Fit, ForwardTrial, Trial

_COSTS_THAT_ADD = "evaluations", "dev_evaluations", "forward_examples", "backward_examples", "search_seconds", "seconds"


def default_folder(job: Job, compute: Compute, resume: bool) -> Path:
    name = f"{job.task.name}-{job.settings.method.replace(':', '-')}-seed{job.settings.seed}"
    return folders.default_folder(Path("runs") / name, lambda own: job.continuing(own, compute).config(compute), resume)


def run_in_folder(job: Job, compute: Compute, folder: Path, resume: bool) -> Run:
    config = job.config(compute)
    folders.check_usable(folder, config, resume)
    if job.is_done_in(folder) and not (folder / folders.WORK).exists():
        return read_run(folder)
    with folders.working_in(folder, config, resume) as work:
        if not job.is_done_in(folder):
            execute(job, compute, work).write(folder)
    return read_run(folder)


def execute(job: Job, compute: Compute, work: Path | None = None) -> Run:
    task, settings, shots = job.task, job.settings, job.draw()
    if not shots.dev and job.row.uses_dev:
        log.info("%s has too few rows for a dev set, so the result is chosen on its training rows.", task.name)
    # numpy's own thread pool would fight torch's for the cores, over matrices too small to need it.
    with PeakMemory() as memory, threadpool_limits({"libscipy_openblas": 1}):
        encoder, notes = readout_encoder(settings, compute)
        trial = prepare_trial(job, shots, compute, work)
        head = fit_untuned_readout(job, trial, encoder)
        searched = bounded(job, trial, head)
        fit = job.row.method().fit(searched)
        if head:  # where nothing is tuned, calibration has counted the same pass over the training rows
            counted = 0 if job.row.tunes else trial.meter.cost.forward_examples
            trial.meter.cost.forward_examples += len(head.left_out) - counted
            notes += head.notes
        encoder = trial.encoder if isinstance(trial, EncoderTrial) else encoder
        backend = trial.evaluator.backend if isinstance(trial, ForwardTrial) else None
        sentence_model = encoder.used if encoder else None
        source = ModelSource(compute, trial.info, backend, sentence_model)
        solution, predictors, held_back = rungs(job, trial, searched, fit, head, source)
        search_seconds = trial.meter.seconds

        tested = run_on_test_rows(predictors, task, trial.train.framing) if task.test else {}
        cost = _cost(job, trial, search_seconds, backend.traffic() if backend else {})
        gap = AgainstMsf() if solution.readout and solution.readout.shortlist else against_msf(searched, fit, task)

    kept = solution if job.keep_weights or not job.row.trains_weights else replace(solution, weights={})
    best, subspace = fit.history[chosen(fit.history)], fit.subspace
    record = RunRecord(
        format=kept.format,
        task=task.name,
        method=settings.method,
        label=job.label,
        seed=settings.seed,
        metric=task.metric,
        **test_figures(tested, task),
        sentence_model=sentence_model,
        notes=notes + _notes(job, fit, tested),
        train_loss=min(fit.lowest_loss, *(c.train_loss for c in fit.history if c.train_loss is not None)),
        start_dev_score=fit.history[0].dev_score,
        dev_score=best.dev_score,
        z=best.z or [],
        calibration=kept.calibration,
        confidence_quantiles=confidence_quantiles(held_back),
        learning_rate=best.rate,
        cost=replace(cost, peak_memory_mb=memory.megabytes()),
        category=task.category,
        rows=_row_counts(task, shots),
        framing=trial.train.framing,
        prompt_length=kept.adaptation.prompt_length,
        model=trial.info,
        subspace=SubspaceUsed.model_validate(subspace, from_attributes=True) if subspace else None,
        init=job.init.record.method if job.init else None,
        config=settings,
        ran_on=compute.remote_place or str(backend.device if backend else encoder and encoder.device),
        dtype=trial.info.precision(fit.rough),
        versions=versions(),
        history=fit.history,
        checksum=files.digest_arrays(kept.arrays()),
        loss_curve=None if fit.loss_curve is None else [[spent, round(loss, 5)] for spent, loss in fit.loss_curve],
        **gap._asdict(),
    ).sealed()
    predictions = result_of(tested).predictions if tested else []
    return Run(
        record,
        record.model_dump(),
        kept,
        predictions,
        sorted(map(row_id, shots.train)) if job.row.tunes else [],
    )


def _cost(job: Job, trial: Trial, search_seconds: float, traffic: dict[str, int]) -> Cost:
    seconds = {"search_seconds": round(search_seconds, 2), "seconds": round(trial.meter.seconds, 2)}
    own: dict[str, Any] = vars(trial.meter.cost) | seconds | traffic
    earlier = {name: own[name] + getattr(job.init.record.cost, name) for name in _COSTS_THAT_ADD} if job.init else {}
    return Cost(**own | earlier)


def _row_counts(task: Task, shots: Shots) -> RowCounts:
    return RowCounts(
        pool=len(task.pool) + len(task.dev),
        train=len(shots.train),
        dev=len(shots.dev),
        test=len(task.test),
        shots_digest=shots.digest,
        test_digest=files.digest(task.test),
        source=task.source,
        label_column=task.label_column,
    )


def _notes(job: Job, fit: Fit, tested: Mapping[str, Tested]) -> list[str]:
    notes, predictions = [], result_of(tested).predictions if tested else []
    best = chosen(fit.history)
    if job.row.tunes and best == 0:
        notes.append("Tuning did not help: no point beat the start on dev, so the start is kept.")
    elif job.row.tunes and tested and tested["tuned"].score <= tested["start"].score:
        rose_on_dev = fit.history[best].dev_score > fit.history[0].dev_score
        notes.append(f"Tuning did not help on the test rows{', though it did on dev' * rose_on_dev}.")
    if fit.trained_on_dev:
        notes.append("It trains on the dev rows too, so its dev score is no test.")
    if len(set(predictions)) == 1 and len({row.outputs[0] for row in job.task.test}) > 1:
        notes.append(f"Every test prediction is the same label, {predictions[0]!r}.")
    return notes
