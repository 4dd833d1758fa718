"""bbt-ipt get-tasks, bbt-ipt sweep and bbt-ipt compare"""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import click

import bbt_ipt
from bbt_ipt.tuning.methods import setting_fields
from bbt_ipt_cli import console, options


def _listed(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[Any, ...]:
    items = [item.strip() for value in values for item in value.split(",") if item.strip()]
    return tuple(click.INT(item, parameter, context) if parameter.name == "seeds" else item for item in items)


@click.command("get-tasks")
@click.argument("folder", metavar="DIR", type=options.PATH)
@click.option("--tasks", "--task", multiple=True, callback=_listed, metavar="A,B", help="Only these.  [default: all]")
@click.option("--clones", type=options.PATH, metavar="DIR", help="Git clones of the sources, in place of a download.")
def get_tasks(folder: Path, **flags: Any) -> None:
    """Build 120 public tasks from their sources. Repeat it to go on after a break."""
    bbt_ipt.get_tasks(folder, **options.given(flags))
    console.say(f"The tasks in {folder} match their checksums. {folder / 'CREDITS.md'} says whose work they are.")


@click.command(cls=options.Grouped, first=("tasks", "methods", "seeds", "model", "shots", "out", "dry_run"))
@click.argument("sources", metavar="[FILE.toml | TASK...]", nargs=-1)
@click.option("--tasks", "--task", multiple=True, callback=_listed, metavar="A,B", help="Paths, or names in --suite.")
@click.option(
    "--methods",
    "--method",
    multiple=True,
    callback=_listed,
    metavar="A,B",
    help="Optimizers and baselines.  [default: zero-shot,calibrated,surrogate,prompt-tuning]",
)
@click.option("--seeds", multiple=True, callback=_listed, metavar="0,1", help="[default: 0,1,2]")
@click.option("--suite", metavar="DIR|FILE", help="A folder or manifest of tasks.")
@click.option("--split", metavar="FILE", help="Take the suite's tasks from this split.")
@click.option("--side", type=click.Choice(("train", "test")), help="Of the split.  [default: test]")
@click.option("--out", metavar="DIR", help="[default: runs/sweep]")
@click.option("--dry-run", is_flag=True, help="Print the grid and an estimate of the time.")
@click.option("--keep-weights", is_flag=True, default=None, help="Save fine-tuned weights in every cell.")
@click.option("--resume", is_flag=True, hidden=True, expose_value=False)  # a sweep always does
@options.test
@options.settings(setting_fields(), leave_out=("seed", "init"))
@options.reading
@options.placement
@options.as_json
def sweep(sources: tuple[str, ...], as_json: bool, dry_run: bool, **flags: Any) -> None:
    """Run tasks x methods x seeds. Finished cells are skipped and broken ones resumed."""
    if len(sources) == 1 and sources[0].endswith(".toml"):
        result = bbt_ipt.sweep_file(sources[0], dry_run=dry_run, **options.given(flags))
    else:
        result = bbt_ipt.sweep(dry_run=dry_run, **options.given(flags | {"tasks": flags["tasks"] + sources}))
    if as_json:
        console.print_json([asdict(cell) for cell in result.cells])
    elif dry_run:
        rows = [[c.task, c.method, c.seed, c.status, f"{c.estimated_seconds:.0f}"] for c in result.cells]
        console.print_table(f"{len(rows)} cells", ["task", "method", "seed", "status", "estimated seconds"], rows)
        console.say(f"Estimated time: {sum(cell.estimated_seconds for cell in result.cells) / 60:.1f} minutes.")
    else:
        done, skipped = (sum(cell.status == status for cell in result.cells) for status in ("done", "finished"))
        console.say(f"{done} cells run, {skipped} skipped as finished, {len(result.failed)} failed.")
        console.say(f"Next: bbt-ipt compare {os.path.normpath(result.folder)}")
    for cell in result.failed:
        console.say(f"Failed: {cell.name}. {cell.error}", err=True)
    sys.exit(1 if result.failed else 0)


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("--html", type=options.PATH, metavar="FILE", help="One self-contained page with charts.")
@click.option("--markdown", type=options.PATH, metavar="FILE", help="Tables as Markdown; - for stdout.")
@click.option("--csv", type=options.PATH, metavar="FILE", help="A row for each task and method; - for stdout.")
@click.option("--latex", type=options.PATH, metavar="FILE", help="Tables for booktabs; - for stdout.")
@click.option("--charts", type=options.PATH, metavar="DIR", help="The page's charts, as PDF and PNG.")
@click.option("--pair", "pairs", nargs=2, multiple=True, metavar="A B", help="Show this pair of methods. Repeatable.")
@options.as_json
def compare(folders: tuple[str, ...], as_json: bool, charts: Path | None, pairs: tuple, **outputs: Path | None) -> None:
    """Compare the runs found under the folders. Needs no model."""
    comparison = bbt_ipt.compare(*folders, pairs=pairs)
    if charts:
        comparison.save_charts(charts)
        console.say(f"Wrote the charts into {charts}", err=True)
    for form, path in options.given(outputs).items():
        if str(path) == "-":
            console.write(getattr(comparison, form)(), ends_the_line=False)
        else:
            comparison.write(cast(Any, form), path)
            console.say(f"Wrote {path}", err=True)
    piped = Path("-") in outputs.values()
    if as_json:
        console.print_json(comparison.data)
    elif not piped:
        for table in comparison.tables:
            console.print_table(table.title, table.header, table.rows, table.note)
        for group in comparison.data["groups"]:
            console.say(group["verdict"])
    for note in comparison.notes:
        console.say(note, err=as_json or piped)
