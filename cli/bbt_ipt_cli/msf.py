"""bbt-ipt msf"""

from pathlib import Path
from typing import Any

import click

from bbt_ipt.core.settings import RECIPES, MsfSettings
from bbt_ipt_cli import options
from bbt_ipt_cli.options import setting


@click.command()
@click.argument("suite", default="samples")
@click.option("--split", type=options.PATH, metavar="FILE", help='JSON whose "train" list names the tasks to use.')
@options.what_is_tuned
@click.option("--dim", type=int, help="Dimensions of the subspace.  [default: 32, or 100 for adapters]")
@setting(MsfSettings, "--prompt-steps", int, "Steps for each task's own prompt.")
@setting(MsfSettings, "--steps", int, "Steps for the decoder.  [default: 30 a task; 10 for adapters]")
@setting(MsfSettings, "--centre-steps", int, "Further steps, mostly at the centre.  [default: a sixth of --steps]")
@setting(MsfSettings, "--recipe", click.Choice(RECIPES), "plain is the paper's; derived pays in long runs.")
@setting(MsfSettings, "--sentence-model", str, "The embedding model that the derived recipe makes new tasks with.")
@setting(MsfSettings, "--hidden", int, "Width of the decoder.  [default: twice --dim, at least 64]")
@setting(MsfSettings, "--alpha", float, "Weight of the reconstruction loss.")
@setting(MsfSettings, "--batch-size", int, "Rows of a task in one step.")
@setting(MsfSettings, "--seed", int, "Picks the shots and the initial weights.")
@click.option(
    "--prompt-dir", type=options.PATH, metavar="DIR", help="Where tasks' prompts or slopes are kept for reuse."
)
@options.sampling(MsfSettings)
@options.reading
@options.placement
@options.output
def msf(suite: str, as_json: bool, **flags: Any) -> None:
    """Learn a subspace from many tasks, by backprop.

    SUITE is a folder of tasks, a TOML manifest, "hub" (25 hub data sets) or "samples" (the default).
    """
    import bbt_ipt
    from bbt_ipt_cli import console

    folder: Path = bbt_ipt.learn_subspace(suite, **options.given(flags))
    record = {key: value for key, value in bbt_ipt.inspect(folder).items() if key not in ("type", "runs", "plot")}
    if as_json:
        console.print_json(record)
        return
    show_subspace(record)
    console.say(f"Saved in {folder}. Next: bbt-ipt ist TASK --subspace {folder}")


def show_subspace(record: dict[str, Any]) -> None:
    from bbt_ipt_cli import console

    if length := record["prompt_length"]:
        keys = {"start_score": "start", "own_score": "own prompt", "reconstructed_score": "reconstructed"}
    else:
        keys = {"start_score": "untuned", "reconstructed_score": "with its code"}
    tasks = record["tasks"]
    rows = [[task["name"], task["metric"], *(f"{task[key]:.1f}" for key in keys)] for task in tasks]
    rows.append(["mean", "", *(f"{sum(task[key] for task in tasks) / len(tasks):.1f}" for key in keys)])
    decoded = f"{length} prompt tokens" if length else "adapters"
    title = f"{record['model']['name']}: {record['dim']} dimensions, {decoded}"
    console.print_table(f"{title} (dev scores)", ["task", "metric", *keys.values()], rows)
    for name, why in record["skipped"].items():
        console.say(f"Skipped {name}. {why}")
