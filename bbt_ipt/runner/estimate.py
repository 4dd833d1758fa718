"""How long a run would take, from timing a few of its own rows."""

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
from bbt_ipt.core.progress import in_short, log, unused_rows
from bbt_ipt.core.templates import MOST_LISTED_LABELS, TEXT
from bbt_ipt.runner.footprint import Footprint
from bbt_ipt.runner.plan import Plan
from bbt_ipt.runner.prepare import (
    backend_for,
    draw,
    first_fit,
    forward_trial,
    is_bounded,
    measures_references,
    readout_encoder,
    shortlists,
    weighing_rows,
)
from bbt_ipt.tasks.shots import Shots
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.baking.lessons import HELD_BACK, OTHER_QUESTIONS, check_can_bake
from bbt_ipt.tuning.baking.questions import passages_for, wordings_for
from bbt_ipt.tuning.baking.statements import statements_of
from bbt_ipt.tuning.jobs.labels import MOST_JUDGED_ROWS, subspace_of
from bbt_ipt.tuning.methods.base import TYPICAL_DEV_CHECKS, RowTotals
from bbt_ipt.tuning.predictors import generate
from bbt_ipt.tuning.readout import SHORTLIST

_TIMED_ROWS = 12
_POPULATION = 12
_LONG_SECONDS = 600
_TIMED_TOKENS = 5
_USUAL_TOKENS = 48
_SHARE_IN_A_FULL_BATCH = 0.6
_MEASURING_PASSES = 4.5
_CHECKS_IN_STYLES = 2
_USUAL_EVALUATIONS = 40
"""A search that weighs measured directions has mostly stopped gaining by then."""
_ORDINARY_ANSWERS = 24
_BAKING_PASSES = 7
"""Over each question and its answer, for the whole run."""
_BAKED_ROW = Row("How much does it cost, and when can I come by to have it done?", (" ".join(["word"] * 32),))
_USUAL_ANSWERS = 500
"""A race has mostly met its rewards by then."""
# What is not timed: an optimizer's and the journal's work for an evaluation, and a head's for a row.
_SECONDS_PER_EVALUATION = 0.001
_SECONDS_PER_FITTED_ROW = 0.001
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
    """The advice for a run of over ten minutes."""
    memory_mb: float | None = None
    """At the peak, with the mapped checkpoint. None where the model is on a GPU, or elsewhere."""
    own_memory_mb: float | None = None
    """Without the mapped checkpoint, which the system can drop and read again."""

    def with_footprint(self, needed: Footprint | None) -> "Estimate":
        if needed is None:
            return self
        return replace(self, memory_mb=round((needed.own + needed.mapped) / 1e6), own_memory_mb=round(needed.own / 1e6))

    def announce(self) -> None:
        unused = self.rows["unused"]
        if unused:
            log.info("%s", unused_rows(unused))
        log.info("%s", in_short(self.seconds, self.memory_mb, self.own_memory_mb))
        if self.quicker:
            log.warning("That is long. %s", self.quicker)


def _timed(work: Callable[[FramedRows], object], rows: FramedRows) -> float:
    began = time.perf_counter()
    work(rows)
    return (time.perf_counter() - began) / len(rows)


def measure_rates(plan: Plan, compute: Compute) -> Rates:
    sample = draw(plan).train[: _TIMED_ROWS + 1]
    embeds = plan.row.needs == "encoder"
    encoder = (
        compute.sentence_encoder(plan.settings.probe_model) if embeds else readout_encoder(plan.settings, compute)[0]
    )
    rates = Rates()
    everything = FramedRows(plan.task.framing("{text}", 8), sample)
    if encoder:
        encoder.embed(everything.texts[:1])
        rates = Rates(embedding=_timed(lambda some: encoder.embed(some.texts), everything))
    if embeds:
        return rates
    backend = backend_for(plan, compute)
    trial = forward_trial(plan, Shots(sample, ()), backend, Meter(), compute.placement.can("score"))
    warm_up = trial.train.take([0])
    rows = trial.train.take(range(1 if len(sample) > 1 else 0, len(sample)))
    if plan.kind == "lora" or plan.user_code.rewards or not compute.placement.can("score"):
        return rates._replace(**_of_generation(plan, backend, rows, compute.placement.can("score")))
    if shortlists(plan, rows.framing):
        few = rows.framing.labels[:: len(rows.framing.labels) // SHORTLIST][:SHORTLIST]
        warm_up, rows = (
            replace(part, rows=tuple(row._replace(options=few) for row in part.rows)) for part in (warm_up, rows)
        )
    adapts = plan.kind == "adapter"
    prompt_length = trial.prompt_length if plan.row.tunes and not plan.row.changes_model else 0
    candidates: Adaptation = Prompts(torch.zeros(1, prompt_length, trial.info.hidden_size))
    if adapts:
        subspace = subspace_of(replace(trial, train=warm_up))
        candidates = subspace.decode(np.zeros((1 if plan.row.needs == "gradients" else _POPULATION, subspace.dim)))
    backend.log_probs(candidates[0], warm_up.inputs)
    first = _timed(lambda some: backend.log_probs(candidates[0], some.inputs), rows)
    again = _timed(lambda some: backend.log_probs(candidates, some.inputs), rows) / len(candidates) if adapts else first
    if plan.row.tunes and plan.row.needs == "passes" and not adapts and backend.info.search_dtype:
        approximate = replace(candidates, approximate=True)
        backend.log_probs(approximate, rows.inputs)
        again = _timed(lambda some: backend.log_probs(approximate, some.inputs), rows)
    generates = rows.framing.kind == "generation"
    generation = _generation_rate(plan, backend, rows) if generates else 0.0
    return rates._replace(first=first, again=again, generation=generation)


def _generation_rate(plan: Plan, backend: Backend, rows: FramedRows) -> float:
    """A few tokens are timed. Answers are taken to be as long as the references, or of a usual length."""
    references = [row.outputs[0] for row in rows.rows if row.outputs]
    length = min(
        rows.framing.max_new_tokens, fmean(backend.spell(references).tokens) + 1 if references else _USUAL_TOKENS
    )
    few = min(_TIMED_TOKENS, rows.framing.max_new_tokens)
    untuned = Prompts.none(backend.info.hidden_size)
    first, more = (
        _timed(
            lambda some: generate(backend, untuned, some),
            replace(rows, framing=replace(rows.framing, max_new_tokens=count)),
        )
        for count in (1, few)
    )
    return first + max(0.0, more - first) / max(1, few - 1) * length * _SHARE_IN_A_FULL_BATCH


def _of_generation(plan: Plan, backend: Backend, rows: FramedRows, can_score: bool) -> dict[str, float]:
    generation = _generation_rate(plan, backend, rows) if rows.framing.kind == "generation" else 0.0
    if plan.user_code.rewards or not can_score:
        return {"generation": generation}
    each = _timed(lambda some: backend.log_probs(Prompts.none(backend.info.hidden_size), some.inputs), rows)
    return {"first": each, "again": each, "generation": generation}


def estimate(plan: Plan, rates: Rates) -> Estimate:
    shots = draw(plan)
    settings = plan.settings
    row = plan.row
    test = len(plan.task.test)
    train = len(shots.train)
    dev = len(shots.dev)
    most = MOST_JUDGED_ROWS if is_bounded(plan) else train + dev
    judged = RowTotals(min(train, most), min(dev or train, most), rotate=train > most, test=test)
    if measures_references(plan):
        judged = judged._replace(train=weighing_rows(train), rotate=False)
    narrows = plan.reads_out and len(plan.task.labels) > MOST_LISTED_LABELS
    exact = rates.again if plan.kind == "adapter" else rates.first
    only_reads_out = plan.reads_out and not row.tunes
    each = rates.embedding if row.needs == "encoder" else rates.again
    if measures_references(plan) and "budget" not in plan.asked.model_fields_set:
        settings = settings.changed(budget=_USUAL_EVALUATIONS)
    seconds = 0.0 if only_reads_out else each * row.method().passes(settings, judged)
    if rates.generation:
        checks = _CHECKS_IN_STYLES if plan.kind == "lora" else TYPICAL_DEV_CHECKS if row.tunes else 1
        generated = test * (2 if row.tunes else 1) + judged.dev * checks
        budget = plan.budget
        by_metric = judged.train if plan.loss == "metric" else 0
        usual = min(budget, _USUAL_ANSWERS) if row.searches and settings.start == "codes" else budget
        generated += usual if plan.user_code.rewards else budget * by_metric
        generated += _ORDINARY_ANSWERS if row.tunes else 0
        if measures_references(plan):
            seconds += _MEASURING_PASSES * (first_fit(shots.train) + train + dev) * rates.first
        seconds += rates.generation * generated
    else:
        # An adapter finds the test rows' contexts ready. A prompt's start is not the untuned model.
        seconds += test * (rates.first + row.tunes * 2 * exact + narrows * _STATE_SHARE * rates.first)
    if plan.reads_out or plan.kind == "adapter":
        seconds += (train + dev) * rates.first * (_STATE_SHARE if narrows else 1)
    seconds += (train + dev + test) * rates.embedding
    if rates.embedding:
        seconds += (train + dev) * _SECONDS_PER_FITTED_ROW
    seconds += _SECONDS_PER_EVALUATION * plan.budget * row.searches
    unused = len({*plan.task.pool, *plan.task.dev}) - train - dev
    counts = {"train": train, "dev": dev, "test": test, "unused": max(0, unused)}
    return Estimate(round(seconds, 2), counts, _quicker_way(plan) if seconds > _LONG_SECONDS else None)


def estimate_baking(plan: Plan, compute: Compute) -> Estimate:
    """Its rows are not written yet, so rows of a usual length are timed."""
    backend = backend_for(plan, compute)
    check_can_bake(backend, plan.task.prompt)
    statements = len(statements_of(plan.task.prompt))
    questions = statements * wordings_for(plan.task.prompt) + len(passages_for(plan.task.prompt))
    questions += OTHER_QUESTIONS + len(plan.task.pool)
    rows = tuple(_BAKED_ROW._replace(text=f"{number}. {_BAKED_ROW.text}") for number in range(_TIMED_ROWS))
    untuned = Prompts.none(backend.info.hidden_size)
    framed = FramedRows(plan.task.framing(TEXT, plan.settings.max_tokens), rows)
    backend.log_probs(untuned, framed.take([0]).inputs)
    seconds = _BAKING_PASSES * questions * _timed(lambda some: backend.log_probs(untuned, some.inputs), framed)
    test = len(plan.task.test) or statements + HELD_BACK
    counts = {"train": questions - statements - 2 * HELD_BACK, "dev": HELD_BACK, "test": test, "unused": 0}
    return Estimate(round(seconds, 2), counts, "A lower --budget is quicker." if seconds > _LONG_SECONDS else None)


def _quicker_way(plan: Plan) -> str:
    labels = len(plan.task.labels)
    ways = []
    if labels > MOST_LISTED_LABELS and not plan.reads_out:
        ways.append("With the readout, the model scores only each row's likeliest labels.")
    if plan.row.tunes and plan.kind in (None, "prompt") and plan.task.kind != "generation":
        ways.append("An adapter, `bbt-ipt ist --tune adapter`, reads each row once, and is far quicker.")
    elif plan.row.tunes:
        ways.append("A lower --budget is quicker.")
    if labels and (plan.row.tunes or not plan.reads_out):
        ways.append("`bbt-ipt baseline --method readout` needs no search, and is often as good.")
    return " ".join(ways) or "Fewer --shots or --test-rows are quicker."
