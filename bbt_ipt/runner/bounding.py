"""Keeps the cost of tuning bounded, however many rows and labels a task has."""

from dataclasses import replace

from bbt_ipt.runner.job import Job
from bbt_ipt.tasks.shots import balanced_sample
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.reading_out import UntunedFit
from bbt_ipt.tuning.search import MOST_JUDGED_ROWS
from bbt_ipt.tuning.trial import ForwardTrial, Trial


def is_bounded(job: Job) -> bool:
    return job.settings.edition > 1 and bool(job.row.tunes or job.settings.readout)


def judged_rows(job: Job, rows: FramedRows) -> FramedRows:
    if len(rows) <= MOST_JUDGED_ROWS or not is_bounded(job):
        return rows
    return replace(rows, rows=balanced_sample(rows.rows, MOST_JUDGED_ROWS, by_label=bool(rows.framing.labels)))


def bounded(job: Job, trial: Trial, head: UntunedFit | None) -> Trial:
    """The trial as its method gets it: points are judged on a sample of the rows, and on their likeliest labels."""
    if not isinstance(trial, ForwardTrial):
        return trial
    train, dev, evaluator = trial.train, judged_rows(job, trial.dev), trial.evaluator
    if head and head.readout.shortlist:
        # A label is scored in too few rows for its bias to be known.
        train, dev, evaluator = (
            head.for_search(train),
            head.for_search(dev),
            replace(evaluator, calibrate=False, centring=0.0),
        )
    judged = judged_rows(job, train)
    evaluator = replace(evaluator, train=judged, dev=dev, more_train=None if judged is train else train)
    return replace(trial, train=train, dev=dev, evaluator=evaluator)
