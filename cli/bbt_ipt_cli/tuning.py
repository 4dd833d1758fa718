"""bbt-ipt ist and bbt-ipt baseline"""

from pathlib import Path
from typing import Any

import click

import bbt_ipt
from bbt_ipt.core.progress import in_words, unused_rows
from bbt_ipt.tuning.methods import baseline_names, optimizer_names, setting_fields
from bbt_ipt_cli import console, options

_FIRST = ("model", "shots", "test", "instruction", "system", "reward", "out", "resume", "dry_run")
_shared = options.group(
    options.test,
    options.reading,
    options.placement,
    click.option("--dry-run", is_flag=True, help="Print an estimate of the time, and stop."),
    options.output,
)


@click.command(cls=options.Grouped, first=_FIRST)
@click.argument("data", metavar="[TASK]", required=False)
@click.option(
    "--optimizer",
    cls=options.Flag,
    section="Tuning",
    metavar="NAME",
    help=f"{', '.join(optimizer_names())}.  [default: surrogate]",
)
@options.settings(setting_fields(optimizer_names()))
@_shared
def ist(**flags: Any) -> None:
    """Tune a task in a subspace, with forward passes only (unless --optimizer adam).

    TASK is a CSV, TSV, JSON, JSON Lines, xlsx or Parquet file, a task folder, a saved data set or
    hf:OWNER/NAME/CONFIG. Without one, a small sample task is tuned.
    """
    _run(bbt_ipt.tune, **flags)


@click.command(cls=options.Grouped, first=("method", *_FIRST))
@click.argument("data", metavar="[TASK]", required=False)
@click.option("--method", type=click.Choice(baseline_names()), required=True)
@options.settings(setting_fields(baseline_names()))
@_shared
def baseline(**flags: Any) -> None:
    """Run a baseline on the shots that ist gets."""
    _run(bbt_ipt.baseline, **flags)


def _run(function: Any, out: Path | None, as_json: bool, dry_run: bool, **flags: Any) -> None:
    if dry_run:
        return _show_estimate(as_json, **flags)
    tuned = function(out=out or True, **options.given(flags))
    if as_json:
        console.print_json(tuned.record)
        console.say(" ".join([*tuned.record["notes"], f"Saved in {tuned.folder}"]), err=True)
        return
    for line in tuned.summary():
        console.say(line)
    if flags["data"] is None:
        console.say("The sample task is model-written and model-labelled: a demonstration, not a measure of quality.")
    console.say(f"Saved in {tuned.folder}. Next: bbt-ipt predict {tuned.folder} FILE")


def _show_estimate(as_json: bool, resume: bool, optimizer: str | None = None, **flags: Any) -> None:
    estimate = bbt_ipt.estimate(**options.given({"method": optimizer} | flags))
    if as_json:
        return console.print_json(estimate)
    console.say("{train:,} training, {dev:,} dev and {test:,} test rows.".format(**estimate["rows"]))
    if unused := estimate["rows"]["unused"]:
        console.say(unused_rows(unused))
    console.say(f"Estimated time: {in_words(estimate['seconds'])}. {estimate['quicker'] or ''}".strip())
