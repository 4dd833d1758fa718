"""Runs one method on one case. The model stays loaded, since a cell takes well under a minute."""

import time
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np

from bbt_ipt.api.planning import plan_call
from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.records import Decoding, Example, Inputs
from bbt_ipt.inference.tuned import Tuned
from bbt_ipt.measures.content import credit
from bbt_ipt.optimizers.protocol import Optimizer, Problem
from bbt_ipt.runner import execution, prepare
from bbt_ipt.runner.plan import Plan
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt.tuning.methods.black_box import begin_job
from bbt_ipt.tuning.search.loop import Loop
from bbt_ipt.tuning.trial import ForwardTrial
from experiments.gym import GYM
from experiments.writing.cases import parts_of, reference
from experiments.writing.running import Figures

QUESTIONS = tomllib.loads((Path(__file__).parent / "questions.toml").read_text(encoding="utf-8"))
ANSWER_TOKENS, _TASK_TOKENS, _TEST_ROWS = 32, 20, 24


def training_rows(examples: int) -> int:
    """The others are for dev."""
    return 3 * examples // 4


class Cells:
    def __init__(self, model: str) -> None:
        self.model, self.compute = model, Compute(model, dtype="float32")

    def on_style(self, case: str, examples: int, options: dict[str, Any]) -> Figures:
        run = execution.execute(self._job(case, examples, options), self.compute)
        answers = Tuned(run, self.compute, max_new_tokens=ANSWER_TOKENS).predict(QUESTIONS["new"])
        return self._judged(case, list(map(str, answers)))

    def on_task(self, name: str, examples: int, options: dict[str, Any]) -> Figures:
        given = {"model": self.model, "shots": examples // 4, "test_rows": _TEST_ROWS, "max_new_tokens": _TASK_TOKENS}
        run = execution.execute(plan_call(GYM / "tasks" / name, None, None, options | given).plan, self.compute)
        return {"score": run.record.test_score}

    def along_a_search(self, case: str, examples: int, options: dict[str, Any], marks: Sequence[int]) -> Figures:
        """One run gives a whole curve: what the optimizer recommended when it had last spent no more than each mark."""
        job, optimizers, points = self._job(case, examples, options), list[Optimizer](), dict[int, np.ndarray]()
        trial = cast(ForwardTrial, prepare.prepare(job, prepare.draw(job), self.compute, None).trial)

        def watched(problem: Problem) -> Optimizer:
            optimizers.append(trial.make_optimizer(problem))
            return optimizers[0]

        def note(report: dict[str, Any]) -> None:
            points.update({mark: optimizers[0].recommend().copy() for mark in marks if report["evaluations"] <= mark})

        search, course = begin_job(replace(trial, callback=note), approximate=True)
        Loop(search, course, trial.settings, watched).run()
        reached = search.subspace.decode(np.array([points.get(mark, 0 * search.best) for mark in marks]))
        figures = [self._judged(case, answers) for answers in self._answers(reached)]
        return figures[-1] | {f"score at {mark}": own["score"] for mark, own in zip(marks, figures, strict=True)}

    def with_its_code(self, case: str, name: str) -> Figures:
        """The sum of its styles' codes, which no search has touched."""
        subspace = load_subspace(name)
        z = np.array([task.name in case.split(" + ") for task in subspace.tasks]) @ subspace.codes
        return self._judged(case, self._answers(subspace.decode(z[None]))[0])

    def at_the_centre(self, case: str) -> Figures:
        return self._judged(case, self._untuned)

    def _job(self, case: str, examples: int, options: dict[str, Any]) -> Plan:
        """Each seed has other examples. Under chrF the dev loss alone chooses, so dev answers need not be written."""
        pairs = np.roll(QUESTIONS["examples"], -options["seed"] * examples, 0)[:examples].tolist()
        rows = [{"prompt": asked, "completion": reference(case, answer, asked)} for asked, answer in pairs]
        given = {"model": self.model, "system": QUESTIONS["system"], "metric": "chrf", "max_new_tokens": 1}
        job, cut = plan_call(rows, None, None, options | given, holds_out=False).plan, training_rows(examples)
        return replace(job, task=replace(job.task, pool=job.task.pool[:cut], dev=job.task.pool[cut:]))

    def _answers(self, candidates: Adaptation) -> list[list[str]]:
        backend, earlier = self.compute.forward_only(), (("system", QUESTIONS["system"]),)
        prompts = tuple(Example(asked, (), earlier) for asked in QUESTIONS["new"])
        inputs = Inputs("generation", "{text}", 256, prompts, backend.info.chat_frame, multiline=True)
        made = backend.generate(candidates, inputs, Decoding(ANSWER_TOKENS))
        return [[answer.text for answer in answers] for answers in made]

    @cached_property
    def _untuned(self) -> list[str]:
        return self._answers(Prompts.none(self.compute.forward_only().info.hidden_size))[0]

    def _judged(self, case: str, answers: Sequence[str]) -> Figures:
        """A pass meets every check, and is still an answer."""
        print(time.strftime("%X"), case, *map(repr, answers[:3]), sep="\n  ")
        credits = list(map(credit, answers, QUESTIONS["new"], self._untuned))
        meets = [all(part.check(answer) for part in parts_of(case)) for answer in answers]
        passes = [kept > 0 and is_met for kept, is_met in zip(credits, meets, strict=True)]
        return {"score": 100 * fmean(passes), "content": fmean(credits)}
