"""bbt-ipt inspect"""

from pathlib import Path
from typing import Any, Literal

import click

import bbt_ipt
from bbt_ipt.tuning.methods import setting_fields
from bbt_ipt_cli import console, options
from bbt_ipt_cli.msf import show_subspace

_FRAMING = ("seed", "shots", "template", "instruction", "max_tokens", "prompt_length", "system", "reward")


@click.command(cls=options.Grouped, first=("rows", "plot", "model"))
@click.argument("path")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--rows", is_flag=True, help="Print a task's rows as read, as JSON Lines.")
@click.option("--plot", "--out", type=options.PATH, metavar="FILE", help="[default: NAME-map.png or NAME-slice.png]")
@click.option("--no-plot", is_flag=True, help="Draw nothing.")
@click.option("--task", metavar="TASK", help="A run's task, if it has moved.")
@options.test
@options.settings({name: setting_fields()[name] for name in _FRAMING})
@options.reading
@options.placement
@options.as_json
def inspect(path: str, rows: bool, plot: Path | None, no_plot: bool, as_json: bool, **flags: Any) -> None:
    """Show what was understood of a task, subspace or run.

    For a subspace it draws the map of its tasks, with any RUNs among them. For a run it draws the
    loss over a slice through its path.
    """
    image: Path | Literal[True] | None = None if no_plot or (as_json and not plot) else plot or True
    facts = bbt_ipt.inspect(path, rows=rows, plot=image, **options.given(flags))
    if rows:
        for row in facts["rows"]:
            console.print_json(row)
        return
    if as_json:
        console.print_json(facts)
        return
    {"task": _show_task, "subspace": _show_map, "run": _show_run}[facts["type"]](facts)
    if facts.get("plot"):
        console.say(f"Drew {facts['plot']}")


def _show_run(facts: dict[str, Any]) -> None:
    for line in facts["summary"]:
        console.say(line)


def _show_task(facts: dict[str, Any]) -> None:
    rows = facts["rows"]
    console.say(f"{facts['name']}: {facts['kind']}, measured by {facts['metric']}")
    console.say(f"Columns: text from {', '.join(facts['text_columns'])}; label from {facts['label_column']}")
    console.say(f"Rows: {rows['pool']} to draw from ({rows['train']} train and {rows['dev']} dev), {rows['test']} test")
    if facts["labels"]:
        console.print_table(
            "Labels", ["label", "word", "to draw from", "test"], [list(x.values()) for x in facts["labels"]]
        )
    if "problem" in facts:
        console.say(f"With {facts['model']}: {facts['problem']}")
        return
    console.say(f"As {facts['model']} reads it: {facts['example']['input']!r}")
    console.say(f"Answer: {facts['example']['output']!r}")
    console.say(f"Shortened: {facts['shortened']} of {facts['of_rows']} rows")


def _show_map(facts: dict[str, Any]) -> None:
    show_subspace(facts)
    rows = [
        [
            run["task"],
            run["method"],
            run["seed"],
            ", ".join(f"{n['task']} ({n['distance']:.1f})" for n in run["nearest"]),
        ]
        for run in facts["runs"]
    ]
    if rows:
        console.print_table("Tuned runs", ["task", "method", "seed", "nearest training tasks (distance)"], rows)
