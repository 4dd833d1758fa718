"""How long a job would take, from timing a few of its own rows."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import in_words, log, unused_rows
from bbt_ipt.core.templates import MOST_LISTED_LABELS
from bbt_ipt.runner.job import Job
from bbt_ipt.runner.reading import (
    backend_for,
    draw,
    forward_trial,
    is_bounded,
    measures_references,
    readout_encoder,
    shortlists,
    weighing_rows,
)
from bbt_ipt.tasks.shots import Shots
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.methods.base import TYPICAL_DEV_CHECKS, RowTotals
from bbt_ipt.tuning.methods.black_box import subspace_of
from bbt_ipt.tuning.predictors import generate
from bbt_ipt.tuning.reading_out import SHORTLIST
from bbt_ipt.tuning.search import MOST_JUDGED_ROWS

_TIMED_ROWS = 12
_POPULATION = 12
_LONG_SECONDS = 600
_TIMED_TOKENS, _USUAL_TOKENS, _SHARE_IN_A_FULL_BATCH = 5, 48, 0.6
_MEASURING_PASSES, _CHECKS_IN_STYLES = 6, 2
_USUAL_ANSWERS = 500
"""A race has mostly met its rewards by then."""
# What is not timed: an optimizer's and the journal's work for an evaluation, and a head's for a row.
_SECONDS_PER_EVALUATION, _SECONDS_PER_FITTED_ROW = 0.001, 0.001
_STATE_SHARE = 0.75
"""Of a pass with a shortlist, what a pass for the state alone costs."""


class Rates(NamedTuple):
    """Seconds for one row."""

    first: float = 0.0
    """A pass over a row that is new to the model."""
    again: float = 0.0
    """A further candidate's pass, as the method runs it."""
    embedding: float = 0.0
    generation: float = 0.0


@dataclass(frozen=True)
class Estimate:
    seconds: float
    """Without loading the model."""
    rows: dict[str, int]
    quicker: str | None
    """The advice for a job of over ten minutes."""

    def announce(self) -> None:
        if unused := self.rows["unused"]:
            log.info("%s", unused_rows(unused))
        log.info("Estimated time: %s.", in_words(self.seconds))
        if self.quicker:
            log.warning("That is long. %s", self.quicker)


def _timed(work: Callable[[FramedRows], object], rows: FramedRows) -> float:
    began = time.perf_counter()
    work(rows)
    return (time.perf_counter() - began) / len(rows)


def measure_rates(job: Job, compute: Compute) -> Rates:
    sample, embeds = draw(job).train[: _TIMED_ROWS + 1], job.row.needs == "encoder"
    encoder = (
        compute.sentence_encoder(job.settings.probe_model) if embeds else readout_encoder(job.settings, compute)[0]
    )
    rates, everything = Rates(), FramedRows(job.task.framing("{text}", 8), sample)
    if encoder:
        encoder.embed(everything.texts[:1])
        rates = Rates(embedding=_timed(lambda some: encoder.embed(some.texts), everything))
    if embeds:
        return rates
    backend = backend_for(job, compute)
    trial = forward_trial(job, Shots(sample, ()), backend, Meter(), compute.placement.can("score"))
    warm_up, rows = trial.train.take([0]), trial.train.take(range(len(sample) > 1, len(sample)))
    if job.kind == "lora" or job.user_code.rewards or not compute.placement.can("score"):
        return rates._replace(**_of_generation(job, backend, rows, compute.placement.can("score")))
    if shortlists(job, rows.framing):
        few = rows.framing.labels[:: len(rows.framing.labels) // SHORTLIST][:SHORTLIST]
        warm_up, rows = (
            replace(own, rows=tuple(row._replace(options=few) for row in own.rows)) for own in (warm_up, rows)
        )
    adapts = job.kind == "adapter"
    candidates: Adaptation = Prompts(
        torch.zeros(1, trial.prompt_length * (job.row.tunes and not job.row.changes_model), trial.info.hidden_size)
    )
    if adapts:
        subspace = subspace_of(replace(trial, train=warm_up))
        candidates = subspace.decode(np.zeros((1 if job.row.needs == "gradients" else _POPULATION, subspace.dim)))
    backend.log_probs(candidates[0], warm_up.inputs)
    first = _timed(lambda some: backend.log_probs(candidates[0], some.inputs), rows)
    again = _timed(lambda some: backend.log_probs(candidates, some.inputs), rows) / len(candidates) if adapts else first
    if job.row.tunes and job.row.needs == "passes" and not adapts and backend.info.search_dtype:
        rough = replace(candidates, rough=True)
        backend.log_probs(rough, rows.inputs)
        again = _timed(lambda some: backend.log_probs(rough, some.inputs), rows)
    generates = rows.framing.kind == "generation"
    generation = _generation_rate(job, backend, rows) if generates else 0.0
    return rates._replace(first=first, again=again, generation=generation)


def _generation_rate(job: Job, backend: Backend, rows: FramedRows) -> float:
    """A few tokens are timed. Answers are taken to be as long as the references, or of a usual length."""
    references = [row.outputs[0] for row in rows.rows if row.outputs]
    length = min(
        rows.framing.max_new_tokens, fmean(backend.spell(references).tokens) + 1 if references else _USUAL_TOKENS
    )
    few, untuned = min(_TIMED_TOKENS, rows.framing.max_new_tokens), Prompts.none(backend.info.hidden_size)
    first, more = (
        _timed(
            lambda some: generate(backend, untuned, some),
            replace(rows, framing=replace(rows.framing, max_new_tokens=count)),
        )
        for count in (1, few)
    )
    return first + max(0.0, more - first) / max(1, few - 1) * length * _SHARE_IN_A_FULL_BATCH


def _of_generation(job: Job, backend: Backend, rows: FramedRows, can_score: bool) -> dict[str, float]:
    generation = _generation_rate(job, backend, rows) if rows.framing.kind == "generation" else 0.0
    if job.user_code.rewards or not can_score:
        return {"generation": generation}
    each = _timed(lambda some: backend.log_probs(Prompts.none(backend.info.hidden_size), some.inputs), rows)
    return {"first": each, "again": each, "generation": generation}


def estimate(job: Job, rates: Rates) -> Estimate:
    shots = draw(job)
    settings, row, test = job.settings, job.row, len(job.task.test)
    train, dev = len(shots.train), len(shots.dev)
    most = MOST_JUDGED_ROWS if is_bounded(job) else train + dev
    judged = RowTotals(min(train, most), min(dev or train, most), rotate=train > most, test=test)
    if measures_references(job):
        judged = judged._replace(train=weighing_rows(train), rotate=False)
    narrows = bool(settings.get("readout")) and len(job.task.labels) > MOST_LISTED_LABELS
    exact = rates.again if job.kind == "adapter" else rates.first
    only_reads_out = settings.get("readout") and not row.tunes
    each = rates.embedding if row.needs == "encoder" else rates.again
    seconds = 0.0 if only_reads_out else each * row.method().passes(settings, judged)
    if rates.generation:
        checks = _CHECKS_IN_STYLES if job.kind == "lora" else TYPICAL_DEV_CHECKS if row.tunes else 1
        generated = test * (1 + row.tunes) + judged.dev * checks
        budget, by_metric = settings.get("budget") or 0, judged.train * (settings.get("loss") == "metric")
        usual = min(budget, _USUAL_ANSWERS) if settings.get("start") == "codes" else budget
        generated += usual if job.user_code.rewards else budget * by_metric
        seconds += _MEASURING_PASSES * train * rates.first * measures_references(job)
        seconds += rates.generation * generated
    else:
        # An adapter finds the test rows' contexts ready. A prompt's start is not the untuned model.
        seconds += test * (rates.first + row.tunes * 2 * exact + narrows * _STATE_SHARE * rates.first)
    if settings.get("readout") or job.kind == "adapter":
        seconds += (train + dev) * rates.first * (_STATE_SHARE if narrows else 1)
    seconds += (train + dev + test) * rates.embedding + (train + dev) * _SECONDS_PER_FITTED_ROW * bool(rates.embedding)
    seconds += _SECONDS_PER_EVALUATION * (settings.get("budget") or 0) * row.searches
    unused = len({*job.task.pool, *job.task.dev}) - train - dev
    counts = {"train": train, "dev": dev, "test": test, "unused": max(0, unused)}
    return Estimate(round(seconds, 2), counts, _quicker_way(job) if seconds > _LONG_SECONDS else None)


def _quicker_way(job: Job) -> str:
    settings, labels = job.settings, len(job.task.labels)
    ways = []
    if labels > MOST_LISTED_LABELS and not settings.get("readout"):
        ways.append("With the readout, the model scores only each row's likeliest labels.")
    if job.row.tunes and job.kind in (None, "prompt") and job.task.kind != "generation":
        ways.append("An adapter, `bbt-ipt ist --tune adapter`, reads each row once, and is far quicker.")
    elif job.row.tunes:
        ways.append("A lower --budget is quicker.")
    if labels and (job.row.tunes or not settings.get("readout")):
        ways.append("`bbt-ipt baseline --method readout` needs no search, and is often as good.")
    return " ".join(ways) or "Fewer --shots or --test-rows are quicker."
