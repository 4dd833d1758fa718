"""Pools the tables that `compare --csv` wrote for one seed each, so that seeds can run apart and be added later."""

import csv
from collections.abc import Sequence
from pathlib import Path

import click

from bbt_ipt.reports.comparison.formats import as_markdown
from bbt_ipt.reports.comparison.grouping import Group, split_by
from bbt_ipt.reports.comparison.reading import COSTS, ComparedRun
from bbt_ipt.reports.comparison.statistics import analyse
from bbt_ipt.reports.comparison.tables import tables_of


def _result(path: Path, seed: int, row: dict[str, str]) -> ComparedRun:
    uncalibrated = {"start_score": 0.0, "test_score": float(row["uncalibrated"])} if row["uncalibrated"] else None
    record = {
        "metric": row["metric"],
        "framing": {"kind": row["type"]},
        "majority_score": float(row["majority_score"]) if row["majority_score"] else None,
        "uncalibrated": uncalibrated,
    }
    identity = {"task": row["task"], "method": row["method"], "name": row["method"], "seed": seed}
    cost = {name: float(row[name]) for name in COSTS}
    return ComparedRun.model_validate(record | identity | {"test_score": row["mean"], "cost": cost, "folder": path})


def pooled(paths: Sequence[Path]) -> tuple[Group, list[str]]:
    """The methods that have every task in every table, and a note for each of the others."""
    results, arenas = [], set()
    for seed, path in enumerate(paths):
        for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines()):
            if row.get("seeds") not in ("0", "1"):
                raise click.ClickException(
                    f"{path} is not a table of one seed. Run `compare --csv` on each seed alone."
                )
            arenas.add((row["model"], int(row["shots"])))
            if row["seeds"] == "1":
                results.append(_result(path, seed, row))
    if len(arenas) != 1:
        raise click.ClickException("The tables must share one model and one number of shots. Pool each kind apart.")
    cells = len(paths) * len({result.task for result in results})
    partial = [name for name, own in split_by(results, lambda result: result.name).items() if len(own) < cells]
    whole = [result for result in results if result.name not in partial]
    if not whole:
        raise click.ClickException("No method has every task in every table. Finish the sweeps first.")
    return Group(*arenas.pop(), whole), [f"{name} lacks a task or a seed; left out." for name in partial]


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(tables: tuple[Path, ...]) -> None:
    group, notes = pooled(tables)
    notes.append("The tables hold no test rows, so the intervals draw tasks and seeds only.")
    click.echo(as_markdown([table._replace(note="") for table in tables_of(analyse(group))], notes))


if __name__ == "__main__":
    main()
