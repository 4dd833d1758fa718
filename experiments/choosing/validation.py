"""Judges a subspace and a search on seen tasks that MSF never trained on. Every choice is made here.

No test row is read: rows of the pool that the search did not get stand in for them.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import click
import numpy as np
from threadpoolctl import threadpool_limits

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.records import Inputs
from bbt_ipt.core.run_settings import SearchSettings
from bbt_ipt.core.templates import default_template
from bbt_ipt.measures.selection import DevCheck
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.optimizers.protocol import make_optimizer
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.shots import draw_shots
from bbt_ipt.tasks.task import FramedRows, Task
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.jobs import labels
from bbt_ipt.tuning.objectives.likelihood import CrossEntropy
from bbt_ipt.tuning.search.loop import Loop
from bbt_ipt.tuning.trial import ForwardTrial

SPLIT = Path(__file__).parent / "held_out.json"
RESULTS = Path(__file__).parent / "results"
HELD_OUT_CLASSIFICATION = (
    *("ag_news", "hate_speech_offensive", "scitail", "sms_spam"),  # no task of their source is trained on
    *("clinc-meta", "ethos-national_origin", "tweet_eval-sentiment", "tweet_eval-stance_feminist"),
)
_VALIDATION_ROWS = 96
_MOST_TOKENS = 48


class Case(NamedTuple):
    task: str
    shots: int
    true_for: tuple[str, ...] = ()
    """If given, these labels become "true" and the rest "false", so that the names say nothing."""


# About 30 training rows each, which is what two cores can afford.
CASES = {
    "clinc-meta": Case("clinc-meta", 6),
    "sms_spam": Case("sms_spam", 16),
    "tweet_eval-sentiment": Case("tweet_eval-sentiment", 10),
    "ag_news as true or false": Case("ag_news", 16, ("Business",)),
    "hate_speech_offensive as true or false": Case("hate_speech_offensive", 16, ("neither",)),
    "tweet_eval-stance_feminist": Case("tweet_eval-stance_feminist", 10),
    "ethos-national_origin": Case("ethos-national_origin", 10),
    "scitail": Case("scitail", 16),
    "commonsense_qa": Case("commonsense_qa", 16),
    "negation": Case("negation", 16),
}
FIRST_CASES = tuple(CASES)[:5]
case_option = click.option("--case", "cases", multiple=True, default=FIRST_CASES, type=click.Choice(list(CASES)))


class _Remembering(LocalBackend):
    """Settings that begin alike share their first evaluations."""

    def __init__(self, model: FrozenModel) -> None:
        super().__init__(model)
        self._known: dict[tuple[str, Inputs], np.ndarray] = {}

    def log_probs(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        key = candidates.digest(), inputs
        if key not in self._known:
            self._known[key] = super().log_probs(candidates, inputs)
        return self._known[key]


_backend_of = lru_cache(maxsize=1)(_Remembering)


def task_of(name: str, gym: Path) -> Task:
    case = CASES[name]
    task = load_task(gym / "tasks" / case.task)
    if not case.true_for:
        return task
    pool = tuple(row._replace(outputs=(str(row.outputs[0] in case.true_for).lower(),)) for row in task.pool)
    return replace(task, pool=pool, labels=("false", "true"))


def evaluator_for(name: str, gym: Path, compute: Compute, calibrate: bool = True, seed: int = 0) -> Evaluator:
    """Its dev rows are the validation rows, as evenly spread over the labels as the pool allows."""
    case = CASES[name]
    backend = _backend_of(compute.local())
    task = task_of(name, gym)
    train = draw_shots(task, case.shots, seed).train
    rest = replace(task, pool=tuple(row for row in task.pool if row not in train))
    validation = draw_shots(rest, _VALIDATION_ROWS // (len(task.labels) or 2), seed=0).train
    framing = task.framing(default_template(backend.info, task.kind, len(task.labels)), _MOST_TOKENS)
    calibrate = calibrate and task.kind == "classification"
    return Evaluator(
        backend=backend,
        train=FramedRows(framing, train),
        dev=FramedRows(framing, validation),
        objective=CrossEntropy(task.metric, float(calibrate)),
        calibrate=calibrate,
    )


def _figures(check: DevCheck, train_loss: float) -> dict[str, float]:
    return {"train_loss": train_loss, "loss": check.dev_loss, "score": check.dev_score}


def without_search(evaluator: Evaluator) -> dict[str, float]:
    untuned = Prompts.none(evaluator.backend.info.hidden_size)
    on_train = evaluator.evaluate(untuned, evaluator.train)
    return _figures(evaluator.check(untuned, on_train), float(on_train.losses[0]))


def after_search(
    evaluator: Evaluator,
    subspace: Subspace,
    settings: SearchSettings,
) -> dict[str, float]:
    """The search's last point, not one chosen on the validation rows."""
    trial = ForwardTrial(
        settings=settings,
        train=evaluator.train,
        dev=evaluator.dev,
        metric=evaluator.objective.metric,
        meter=evaluator.meter,
        info=evaluator.backend.info,
        evaluator=evaluator,
        prompt_length=subspace.prompt_length,
        learned=subspace,
        make_optimizer=make_optimizer,
        init=None,
    )
    with threadpool_limits({"libscipy_openblas": 1}):
        search, course, _ = labels.begin(trial, approximate=True)
        Loop(search, replace(course, dev_checks=1), settings, make_optimizer).run()
    return _figures(search.history[-1], search.lowest_loss) | {"start_score": search.history[0].dev_score}


def judge_all(
    judge: Callable[[Compute, str, str], Mapping[str, float]],
    names: Collection[str],
    cases: Sequence[str],
    compute: Compute,
    path: Path,
) -> str:
    """Adds each figure that the file lacks as it arrives, and gives the table of all."""
    done = json.loads(path.read_text()) if path.is_file() else {}
    done |= {name: {} for name in names if name not in done}
    for case in cases:
        missing = [(name, case) for name in names if case not in done[name]]
        for number, figures in compute.spread(judge, missing):
            done[missing[number][0]][case] = {key: round(value, 4) for key, value in figures.items()}
            files.write_json(path, done)
    return _table(done, cases)


def _table(done: Mapping[str, Any], cases: Sequence[str]) -> str:
    def mean_loss(own: Mapping[str, Any], key: str) -> str:
        return f"{fmean(own[case][key] for case in cases):.3f}" if key in own[cases[0]] else ""

    rows = [
        [
            name,
            *(f"{own[case]['score']:.1f}" for case in cases),
            f"{fmean(own[case]['score'] for case in cases):.1f}",
            *(mean_loss(own, key) for key in ("loss", "train_loss")),
        ]
        for name, own in done.items()
        if all(case in own for case in cases)
    ]
    return markdown_table(["Setting", *cases, "Mean score", "Validation loss", "Training loss"], rows)
