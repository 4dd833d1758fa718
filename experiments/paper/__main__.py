"""Runs experiments of the IPT paper. Each resumes, and writes a table and a figure."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import bbt_ipt
from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt_cli import console, options
from experiments.gym import GYM
from experiments.paper import figures, neighbours, report
from experiments.paper.definitions import EXPERIMENTS, Arm
from experiments.paper.sizes import SIZES
from experiments.paper.study import Study


def run_experiment(name: str, study: Study, model: str | None, results: Path) -> None:
    arms = [
        replace(arm, space=replace(arm.space, model=model or arm.space.model)) for arm in EXPERIMENTS[name](study.size)
    ]
    rows = [row for arm in arms for row in figures.of_arm(study, arm)]
    data, table, plot = {"scores": rows}, report.scores_table(rows), results / f"{name}.png"
    if name == "task-map":
        data["neighbours"] = neighbours.of_map(_draw_map(study, arms, plot))
        table += "\n" + report.neighbours_table(data["neighbours"])
    else:
        report.draw_scores(name, rows, plot)
    if name == "limits":
        data["msf"] = figures.of_msf(study, arms[0].space)
        table += "\n" + report.msf_table(data["msf"])
    files.write_json(results / f"{name}.json", data)
    files.write_text(results / f"{name}.md", table)


def _draw_map(study: Study, arms: list[Arm], plot: Path) -> dict[str, Any]:
    """Each unseen task is placed once, by the paper's optimizer."""
    runs = [study.run(replace(arm, methods=("adam",), seeds=arm.seeds[:1])) for arm in arms]
    return bbt_ipt.inspect(study.subspace(arms[0].space), runs=[run for own in runs for run in own], plot=plot)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(EXPERIMENTS)))
@click.option("--size", type=click.Choice(list(SIZES)), default="cpu", show_default=True)
@click.option("--suite", type=options.PATH, default=GYM / "tasks", help="A folder of tasks.")
@click.option("--splits", type=options.PATH, help="The folder of split files.  [default: by --size]")
@click.option("--work", type=options.PATH, default="runs/paper", show_default=True)
@click.option("--results", type=options.PATH, default="experiments/paper/results", show_default=True)
@options.placement
def main(
    names: tuple[str, ...],
    size: str,
    suite: Path,
    splits: Path | None,
    work: Path,
    results: Path,
    model: str | None,
    **placement: Any,
) -> None:
    splits = splits or SIZES[size].splits or suite.parent / "splits"
    try:
        with console.reporting(), Compute(**options.given(placement)) as compute:
            study = Study(SIZES[size], suite, splits, work / size, compute)
            for name in names or EXPERIMENTS:
                run_experiment(name, study, model, results / size)
                click.echo(f"Wrote {results / size / name}.md, .json and .png")
    except BbtIptError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
