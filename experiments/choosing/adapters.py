"""Chooses how an adapter subspace is learned and searched, on the real model and on tasks held out of MSF.

Every arm differs from the defaults in what its name says. No test row is read.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import click

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.core.run_settings import SearchSettings
from bbt_ipt.msf import adapters
from bbt_ipt.msf.episodes import Episodes, learn_cores, two_stage_cores
from bbt_ipt.msf.learning import frame_tasks
from bbt_ipt.msf.seen import default_kept_folder
from bbt_ipt.subspaces.adapter import SURVEYED_ROWS, AdapterSubspace
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tuning.search import SearchRules
from experiments.choosing import validation
from experiments.choosing.adapter_arms import ARMS, Arm
from experiments.gym import GYM

MSF = MsfSettings(shots=48, max_tokens=64, recipe="derived")
_LONG = 200
GROUPS = {
    "No sibling": ("sms_spam", "scitail", "ag_news as true or false", "hate_speech_offensive as true or false"),
    "A sibling": ("clinc-meta", "tweet_eval-sentiment", "tweet_eval-stance_feminist", "ethos-national_origin"),
    "Choice": ("commonsense_qa",),
    "Generation": ("negation",),
}


class Judge:
    def __init__(self, compute: Compute, gym: Path, names: list[str], msf: MsfSettings = MSF) -> None:
        self._compute, self._gym = compute, gym
        seen, _ = frame_tasks([load_task(gym / "tasks" / name) for name in names], compute.local(), msf)
        parts = adapters.framed_parts(seen, msf)
        self._basis, self._tasks = adapters.linearize(parts, msf, compute, default_kept_folder())
        self._learned = cache(self._learn)

    def _learn(self, source: str, dim: int, steps: int, episodes: Episodes) -> AdapterSubspace:
        if source == "two stages":
            cores = two_stage_cores(self._tasks, dim=dim, steps=steps, seed=0, alpha=MSF.alpha)
        else:
            cores = learn_cores(self._tasks, dim=dim, steps=steps, seed=0, episodes=episodes, rules=SearchRules())
        arrays = {"cores": adapters.scaled(cores, self._tasks).numpy(), **self._basis.arrays()}
        return adapters.subspace_of(arrays, self._compute.local().info)

    def __call__(self, arm: Arm, case: str, seed: int) -> Mapping[str, float]:
        evaluator = validation.evaluator_for(case, self._gym, self._compute, seed=seed)
        evaluator = replace(evaluator, backend=LocalBackend(self._compute.local()))
        if arm.source == "untuned":
            return validation.without_search(evaluator)
        if arm.source == "random":
            survey = evaluator.backend.survey(evaluator.train.chunks(SURVEYED_ROWS)[0].inputs, None)
            subspace = AdapterSubspace.random(evaluator.backend.info, survey, dim=arm.dim, seed=seed)
        else:
            subspace = self._learned(arm.source, arm.dim, arm.steps, arm.episodes)
        settings = SearchSettings(method=arm.optimizer, budget=arm.budget, seed=seed, **arm.search)
        return validation.after_search(evaluator, subspace, settings, arm.rules)


def table(done: Mapping[str, Mapping[str, Mapping[str, float]]]) -> str:
    def mean(arm: str, cases: tuple[str, ...], figure: str, digits: int) -> str:
        own = [figures[figure] for key, figures in done[arm].items() if key.partition("/")[0] in cases]
        return f"{fmean(own):.{digits}f}" if own else ""

    labelled = GROUPS["No sibling"] + GROUPS["A sibling"]
    rows = [
        [
            arm,
            *(mean(arm, cases, "score", 1) for cases in (*GROUPS.values(), labelled)),
            *(mean(arm, labelled, figure, 3) for figure in ("loss", "train_loss")),
        ]
        for arm in ARMS
        if arm in done
    ]
    return markdown_table(["Arm", *GROUPS, "Classification", "Its validation loss", "Its training loss"], rows)


@click.command(help=__doc__)
@click.argument("arms", nargs=-1, type=click.Choice(list(ARMS)))
@click.option("--seeds", default=2, show_default=True)
@click.option("--results", type=Path, default=validation.RESULTS / "adapters.json")
def main(arms: tuple[str, ...], seeds: int, results: Path) -> None:
    done = json.loads(results.read_text()) if results.is_file() else {}
    judge = Judge(Compute(), GYM, json.loads(validation.SPLIT.read_text())["train"])
    for name in arms or ARMS:
        own = done.setdefault(name, {})
        # The long searches leave out choice and generation, whose evaluations cost many times more.
        groups = list(GROUPS.values())[: 2 if ARMS[name].budget > _LONG else None]
        for case in (case for cases in groups for case in cases):
            for seed in (seed for seed in range(seeds) if f"{case}/{seed}" not in own):
                figures = judge(ARMS[name], case, seed)
                own[f"{case}/{seed}"] = {key: round(figures[key], 3) for key in ("score", "loss", "train_loss")}
            results.write_text(json.dumps(done))
    files.write_text(results.with_suffix(".md"), table(done) + "\n")
    click.echo(table(done))


if __name__ == "__main__":
    main()
