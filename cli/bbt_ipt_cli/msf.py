"""bbt-ipt msf"""

from pathlib import Path
from typing import Any

import click

import bbt_ipt
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt_cli import console, options


@click.command(cls=options.Grouped, first=("model", "split", "tune", "dim", "out", "resume"))
@click.argument("suite", default="samples")
@click.option("--split", type=options.PATH, metavar="FILE", help='JSON whose "train" list names the tasks to use.')
@click.option("--task", "tasks", multiple=True, metavar="TASK", help="One more task. Repeatable.")
@click.option("--style", multiple=True, metavar="FILE.py:FUNCTION", help="One more style, for styles. Repeatable.")
@options.settings(MsfSettings.model_fields)
@click.option(
    "--prompt-dir", type=options.PATH, metavar="DIR", help="Where tasks' prompts or slopes are kept for reuse."
)
@options.reading
@options.placement
@options.output
def msf(suite: str, as_json: bool, **flags: Any) -> None:
    """Learn a subspace from many tasks, by backprop.

    SUITE is a folder of tasks, a TOML manifest, "hub" (25 hub data sets) or "samples" (the default). "styles" learns
    formats and ways of writing from a chat model's own answers, with no data of yours.
    """
    folder: Path = bbt_ipt.learn_subspace(suite, **options.given(flags))
    record = {key: value for key, value in bbt_ipt.inspect(folder).items() if key not in ("type", "runs", "plot")}
    if as_json:
        console.print_json(record)
        return
    show_subspace(record)
    console.say(f"Saved in {folder}. Next: bbt-ipt ist TASK --subspace {folder}")


def show_subspace(record: dict[str, Any]) -> None:
    length = record["prompt_length"]
    if length:
        keys = {"start_score": "start", "own_score": "own prompt", "reconstructed_score": "reconstructed"}
    else:
        keys = {"start_score": "untuned", "reconstructed_score": "with its code"}
    tasks = record["tasks"]
    rows = [[task["name"], task["metric"], *(f"{task[key]:.1f}" for key in keys)] for task in tasks]
    rows.append(["mean", "", *(f"{sum(task[key] for task in tasks) / len(tasks):.1f}" for key in keys)])
    decoded = f"{length} prompt tokens" if length else {"lora": "LoRAs"}.get(record["kind"], "adapters")
    title = f"{record['model']['name']}: {record['dim']} dimensions, {decoded}"
    console.print_table(f"{title} (dev scores)", ["task", "metric", *keys.values()], rows)
    for name, why in record["skipped"].items():
        console.say(f"Skipped {name}. {why}")
