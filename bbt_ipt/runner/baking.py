"""The stages that only a baked prompt has: its rows are written first, and it is tested against its teacher."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.journal import Journal
from bbt_ipt.backends.protocol import Backend
from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Framing
from bbt_ipt.measures import metrics
from bbt_ipt.runner.evaluate import Tested
from bbt_ipt.runner.footprint import check_fits
from bbt_ipt.runner.framing import framing_of, learned_subspace
from bbt_ipt.runner.plan import Plan
from bbt_ipt.runner.prepare import Prepared, backend_for
from bbt_ipt.store.findings import Baked, ThreeAnswers
from bbt_ipt.tasks.shots import Shots, sample_of
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.baking.lessons import ANSWER_TOKENS, Lessons, check_can_bake, tokens_of, write_lessons
from bbt_ipt.tuning.baking.lines import Probe, status_of
from bbt_ipt.tuning.baking.statements import statements_of
from bbt_ipt.tuning.objectives.divergence import divergences, share_recovered
from bbt_ipt.tuning.predictors import ModelPredictor
from bbt_ipt.tuning.trial import Fit, ForwardTrial

_SHOWN_ANSWERS = 3


class Written(NamedTuple):
    plan: Plan
    """With the lessons as its task's rows."""
    shots: Shots
    lessons: Lessons
    meter: Meter


def _brief(plan: Plan, framing: Framing) -> Framing:
    return replace(framing, max_new_tokens=plan.settings.max_new_tokens or ANSWER_TOKENS)


def write_rows(plan: Plan, compute: Compute, work: Path | None) -> Written:
    backend = backend_for(plan, compute)
    check_can_bake(backend, plan.task.prompt)
    check_fits(plan, compute)
    meter = Meter()
    framing = _brief(plan, framing_of(plan, backend, learned_subspace(plan, backend.info)))
    lessons = write_lessons(
        Journal(backend, work and work / "lessons", meter), plan.task, framing, meter, plan.settings.seed
    )
    shots = Shots(lessons.weighing + lessons.measuring, lessons.dev)
    task = replace(plan.task, pool=shots.train + shots.dev, test=sample_of(lessons.test, plan.settings.test_rows))
    return Written(replace(plan, task=task), shots, lessons, meter)


@dataclass
class TestedAgainstTheTeacher(Tested):
    divergences: np.ndarray = field(default_factory=lambda: np.zeros(0))
    of_the_untuned: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def score(self) -> float:
        return share_recovered(self.divergences, self.of_the_untuned)

    @property
    def uncalibrated_score(self) -> float:
        return self.score

    @cached_property
    def resamples(self) -> list[float]:
        def on_rows(rows: np.ndarray) -> float:
            return round(share_recovered(self.divergences[rows], self.of_the_untuned[rows]), 2)

        return metrics.bootstrap(on_rows, len(self.divergences))

    def rows_that_differ(self, other: Tested) -> int:
        assert isinstance(other, TestedAgainstTheTeacher)
        return int((self.divergences != other.divergences).sum())


class Outcome(NamedTuple):
    tested: dict[str, Tested]
    baked: Baked
    tokens_saved: int


def judge_against_the_teacher(written: Written, prepared: Prepared, fit: Fit, compute: Compute) -> Outcome:
    plan = written.plan
    trial = prepared.trial
    assert isinstance(trial, ForwardTrial)
    backend = trial.evaluator.backend
    framing = _brief(plan, prepared.dev.framing)
    source = ModelSource(compute, trial.info, backend)
    tuned, start = (plan.row.method().load(solution, source) for solution in (fit.result, fit.start))
    assert isinstance(tuned, ModelPredictor) and isinstance(start, ModelPredictor)
    untuned = ModelPredictor(backend, Prompts.none(trial.info.hidden_size))
    rows = FramedRows(framing, tuple(dict.fromkeys([*plan.task.test, *written.lessons.probes.values()])))
    count = len(plan.task.test)

    with track("Testing against the prompted model"):
        before, after = (divergences(predictor.backend, predictor.adaptation, rows) for predictor in (untuned, tuned))
        at_the_start = after if fit.start is fit.result else divergences(start.backend, start.adaptation, rows)
        answers = tuned(rows).predictions
        shown = rows.take(np.unique(np.linspace(0, count - 1, _SHOWN_ANSWERS).astype(int)))
        bare = untuned(shown).predictions

    probes = {
        row: Probe(row.text, row.outputs[0], answer, share_recovered(after[number, None], before[number, None]))
        for number, (row, answer) in enumerate(zip(rows.rows, answers, strict=True))
    }
    of_lines = {line: probes[row] for line, row in written.lessons.probes.items()}
    baked = Baked(
        prompt=plan.task.prompt,
        lines=[
            (line, status_of(line, of_lines.get(line), list(probes.values())))
            for line in statements_of(plan.task.prompt)
        ],
        answers=[
            ThreeAnswers(question=row.text, bare=answer, prompted=row.outputs[0], baked=probes[row].baked)
            for row, answer in zip(shown.rows, bare, strict=True)
        ],
    )
    tested: dict[str, Tested] = {
        rung: TestedAgainstTheTeacher(plan.task, divergences=by_row[:count], of_the_untuned=before[:count])
        for rung, by_row in (("untuned", before), ("start", at_the_start), ("tuned", after))
    }
    tested["tuned"].predictions = answers[:count]
    return Outcome(tested, baked, _tokens_saved(backend, plan.task.prompt))


def _tokens_saved(backend: Backend, prompt: str) -> int:
    """Where a request has no system prompt, the chat template may put in one of its own, which the prompt replaces."""
    return max(0, tokens_of(backend, prompt) - backend.info.default_system_tokens)
