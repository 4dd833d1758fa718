"""How long a job would take, from timing a few of its rows."""

import time

import torch

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.settings import DEFAULT_PROMPT_LENGTH
from bbt_ipt.runner.job import Job
from bbt_ipt.tasks.shots import draw_shots
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.methods.base import RowTotals

_TIMED_ROWS = 16


def seconds_per_pass(job: Job, compute: Compute) -> float:
    settings, backend = job.settings, compute.forward_only(job.default_model)
    framing = job.framing(backend.info, job.subspace_for(backend.info))
    rows = FramedRows(framing, draw_shots(job.task, settings.shots, settings.seed).train[:_TIMED_ROWS])
    prompts = Prompts(torch.zeros(2, settings.prompt_length or DEFAULT_PROMPT_LENGTH, backend.info.hidden_size))
    began = time.perf_counter()
    backend.score(prompts, rows.inputs)
    return (time.perf_counter() - began) / (len(prompts) * len(rows))


def passes(job: Job) -> float:
    """About how many forward passes of one row the job takes."""
    rows = RowTotals(*map(len, draw_shots(job.task, job.settings.shots, job.settings.seed)))
    testing = len(job.task.test) * (2 if job.task.kind == "generation" else 1) * (2 if job.row.tunes else 1)
    return job.row.method().passes(job.settings, rows) + testing
