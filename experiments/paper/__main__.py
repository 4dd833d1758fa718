"""Runs experiments of the IPT paper. Each resumes, and writes a table and a figure."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import bbt_ipt
from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt_cli import options
from bbt_ipt_cli.reporting import reporting
from experiments.gym import GYM
from experiments.paper import figures, findings, neighbours, report
from experiments.paper.definitions import EXPERIMENTS, Arm
from experiments.paper.sizes import SIZES
from experiments.paper.study import Study


def run_experiment(name: str, study: Study, model: str | None, results: Path, again: bool) -> None:
    size = study.size
    plot = results / f"{name}.png"
    arms = [replace(arm, space=replace(arm.space, model=model or arm.space.model)) for arm in EXPERIMENTS[name](size)]
    data = json.loads(plot.with_suffix(".json").read_text()) if again else _measure(name, study, arms, plot)
    rows = data["scores"]
    data |= {"scale": report.scale_of(study, arms, rows), "findings": findings.of(name, data)}
    scale = "; ".join(f"{key}: {value}" for key, value in data["scale"].items())
    parts = [f"# {name}\n", f"{scale}.\n", report.findings_table(data["findings"]), report.scores_table(rows)]
    parts += [report.neighbours_table(data["neighbours"])] if "neighbours" in data else []
    parts += [report.msf_table(data["msf"])] if "msf" in data else []
    if name != "task-map":
        report.draw_scores("{0}: {model}, {tuned}".format(name, **data["scale"]), rows, plot)
    files.write_text(plot.with_suffix(".json"), json.dumps(data) + "\n")
    files.write_text(plot.with_suffix(".md"), "\n".join(parts))


def _measure(name: str, study: Study, arms: list[Arm], plot: Path) -> dict[str, Any]:
    data = {"scores": [row for arm in arms for row in figures.of_arm(study, arm)]}
    if name == "task-map":
        data["neighbours"] = neighbours.of_map(_draw_map(study, arms, plot))
    if name == "limits" and not study.size.adapts:
        data["msf"] = figures.of_msf(study, arms[0].space)
    return data


def _draw_map(study: Study, arms: list[Arm], plot: Path) -> dict[str, Any]:
    """Each unseen task is placed once, by the paper's optimizer."""
    runs = [study.run(replace(arm, methods=("adam",), seeds=arm.seeds[:1])) for arm in arms]
    return bbt_ipt.inspect(study.subspace(arms[0].space), runs=[run for own in runs for run in own], plot=plot)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(EXPERIMENTS)))
@click.option("--size", type=click.Choice(list(SIZES)), default="adapters", show_default=True)
@click.option("--suite", type=options.PATH, default=GYM / "tasks", help="A folder of tasks.")
@click.option("--splits", type=options.PATH, help="The folder of split files.  [default: by --size]")
@click.option("--work", type=options.PATH, default="runs/paper", show_default=True)
@click.option("--results", type=options.PATH, default="experiments/paper/results", show_default=True)
@click.option("--rewrite", is_flag=True, help="Write the tables and figures again from the saved scores.")
@options.placement
def main(
    names: tuple[str, ...],
    size: str,
    suite: Path,
    splits: Path | None,
    work: Path,
    results: Path,
    model: str | None,
    rewrite: bool,
    **placement: Any,
) -> None:
    splits = splits or SIZES[size].splits or suite.parent / "splits"
    try:
        with reporting(), Compute(**options.given(placement)) as compute:
            study = Study(SIZES[size], suite, splits, work / size, compute)
            for name in names or EXPERIMENTS:
                run_experiment(name, study, model, results / size, rewrite)
                click.echo(f"Wrote {results / size / name}.md, .json and .png")
    except BbtIptError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
