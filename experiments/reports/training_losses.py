"""Sets the optimizers' training losses side by side, and counts the evaluations that one needs to match another."""

import math
from collections.abc import Sequence
from statistics import fmean, median

import click

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.reports.comparison.grouping import Group, group_runs
from bbt_ipt.reports.comparison.reading import find_runs
from bbt_ipt.reports.comparison.tables import number


def evaluations_to_reach(curve: Sequence[Sequence[float]], loss: float) -> float:
    """Infinite if the search never got there. A generation counts whole."""
    return next((spent for spent, lowest in curve if lowest <= loss), math.inf)


def _needed(group: Group, task: str, method: str, reference: str) -> float | None:
    ours, theirs = group.cell(task, method), group.cell(task, reference)
    counts = [
        evaluations_to_reach(ours[seed].loss_curve, theirs[seed].train_loss or 0)
        for seed in ours.keys() & theirs.keys()
    ]
    return median(counts) if counts else None


def _show(count: float | None) -> str:
    return "never" if count == math.inf else number(count, "{:g}")


def table_of(group: Group, method: str, references: Sequence[str]) -> str:
    names = [name for name, run in group.methods.items() if run.subspace]
    needed = [{task: _needed(group, task, method, reference) for task in group.tasks} for reference in references]
    rows = []
    for task in group.tasks:
        losses = ([run.train_loss or 0 for run in group.cell(task, name).values()] for name in names)
        shown = [f"{fmean(own):.3f}" if own else "n/a" for own in losses]
        rows.append([task, *shown, *(_show(own[task]) for own in needed)])
    known = ([count for count in own.values() if count is not None] for own in needed)
    rows.append(["Median", *[""] * len(names), *(_show(median(own) if own else None) for own in known)])
    return markdown_table(["Task", *names, *(f"{method} matches {name} after" for name in references)], rows)


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True)
@click.option("--method", default="surrogate", show_default=True)
@click.option("--matches", "references", multiple=True, default=("cma", "cma-300"), show_default=True)
def main(folders: tuple[str, ...], method: str, references: tuple[str, ...]) -> None:
    try:
        groups, _ = group_runs(find_runs(folders)[0])
    except BbtIptError as error:
        raise click.ClickException(str(error)) from error
    for group in groups:
        click.echo(table_of(group, method, references))


if __name__ == "__main__":
    main()
