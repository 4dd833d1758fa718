"""Learns small subspaces that differ in one part of the recipe, and searches each on held-out tasks."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.msf_settings import MsfSettings, Recipe
from bbt_ipt.core.run_settings import SearchSettings
from bbt_ipt.msf import learning
from bbt_ipt.msf.training import Training
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.suites import read_split
from experiments.choosing import training_variants, validation
from experiments.gym import GYM

# The first stage is the shipped subspace's, so its prompts are reused.
SMALL = MsfSettings(tune="prompt", dim=16, prompt_steps=12, steps=120, centre_steps=20, max_tokens=64)
BUDGET = 30
ARMS: dict[str, dict[str, Any]] = {
    "smooth": {},
    "smooth, another seed": {"seed": 1},
    "plain": {"recipe": "plain", "centre_steps": 0},
    "derived": {"recipe": "derived"},
    "no whitening": {"whitens": False},
    "no centring": {"centring": 0.0},
    "no noise": {"noise": 0.0},
    "no settling": {"centre_steps": 0},
    "no training near the centre": {"centre_share": 0.0, "centre_steps": 0},
    "no varied labels": {"varies_labels": False},
    "all tasks": {"all_tasks": True},
    "d = 100": {"dim": 100},
    "20 tokens": {"prompt_length": 20},
    "letters for labels": {"training": training_variants.Renamed},
    "roughness penalty": {"training": training_variants.Straightened},
    "loss after a search step": {"training": training_variants.AfterSearch},
}


def _learn(arm: dict[str, Any], gym: Path, compute: Compute, folder: Path) -> Path:
    names = read_split(validation.SPLIT)["train"]
    if not arm.pop("all_tasks", False):
        names = [name for name in read_split(gym / "splits" / "quick.json")["train"] if name in names]
    training = arm.pop("training", Training)
    changes = {name: arm.pop(name) for name in Recipe._fields if name in arm}
    settings = SMALL.changed(**arm, recipe_changes=changes)
    if not settings.centre_steps:  # it trains as long as the others
        settings = settings.changed(steps=(SMALL.steps or 0) + (SMALL.centre_steps or 0))
    tasks = [load_task(gym / "tasks" / name) for name in names]
    return learning.learn_subspace(tasks, settings, compute, out=folder, resume=True, trainer=training)


def _judge(gym: Path, work: Path, compute: Compute, name: str, case: str) -> dict[str, float]:
    subspace = load_subspace(_learn(dict(ARMS[name]), gym, compute, work / name.replace(" ", "-")))
    evaluator = validation.evaluator_for(case, gym, compute)
    return validation.after_search(evaluator, subspace, SearchSettings(budget=BUDGET))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(ARMS)))
@validation.case_option
@click.option("--gym", type=click.Path(path_type=Path), default=GYM)
@click.option("--model")
@click.option("--work", type=click.Path(path_type=Path), default="runs/ablations", show_default=True)
@click.option("--results", type=click.Path(path_type=Path), default=validation.RESULTS / "ablations.json")
@click.option("--workers", type=int)
def main(
    names: tuple[str, ...],
    cases: tuple[str, ...],
    gym: Path,
    model: str | None,
    work: Path,
    results: Path,
    workers: int | None,
) -> None:
    judge = partial(_judge, gym, work)
    with Compute(model, workers=workers) as compute:
        click.echo(validation.judge_all(judge, names or ARMS, cases, compute, results))


if __name__ == "__main__":
    main()
