"""bbt-ipt ist, bbt-ipt bake and bbt-ipt baseline"""

import shlex
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

import bbt_ipt
from bbt_ipt.core.progress import in_short, unused_rows
from bbt_ipt.core.run_settings import NOT_FOR_BAKING
from bbt_ipt.core.settings import SAMPLE_PROMPT
from bbt_ipt.tuning.methods import baseline_names, optimizer_names, setting_fields
from bbt_ipt_cli import console, options

_FIRST = ("model", "shots", "test", "instruction", "system", "reward", "out", "resume", "dry_run")
_running = options.group(
    options.placement,
    click.option("--dry-run", is_flag=True, help="Print an estimate of the time and the memory, and stop."),
    options.output,
)
_shared = options.group(options.test, options.reading, _running)
_searching = options.group(
    click.option(
        "--optimizer",
        cls=options.Flag,
        section="Tuning",
        metavar="NAME",
        help=f"{', '.join(optimizer_names())}.  [default: surrogate]",
    ),
    click.option("--finish", is_flag=True, default=None, help="End a stopped search with its best result so far."),
)


@click.command(cls=options.Grouped, first=_FIRST)
@click.argument("data", metavar="[TASK]", required=False)
@_searching
@options.settings(setting_fields(optimizer_names()))
@_shared
def ist(**flags: Any) -> None:
    """Tune a task in a subspace, with forward passes only (unless --optimizer adam).

    TASK is a CSV, TSV, JSON, JSON Lines, xlsx or Parquet file, a task folder, a saved data set or
    hf:OWNER/NAME/CONFIG. Without one, a small sample task is tuned.
    """
    _run(bbt_ipt.tune, **flags)


@click.command(cls=options.Grouped, first=("model", "questions", "out", "resume", "dry_run"))
@click.argument("prompt", metavar="[PROMPT_FILE]", type=options.PATH, required=False)
@click.option("--questions", metavar="FILE", help="Requests of your own, such as a log, besides those that it writes.")
@click.option("--test", metavar="FILE", help="Questions to test on, in place of some that the model writes.")
@click.option("--backprop", is_flag=True, default=None, help="Run the rival: distil a LoRA by backprop.")
@_searching
@options.settings(setting_fields(optimizer_names()), leave_out=NOT_FOR_BAKING)
@options.text_column
@options.no_header
@options.encoding
@_running
def bake(prompt: Path | None, **flags: Any) -> None:
    """Bake a system prompt into a LoRA, with no data and no backprop.

    Requests then need no system prompt. Without a file, a sample prompt for a bicycle shop is baked. The model is
    HuggingFaceTB/SmolLM2-360M-Instruct, unless --model names another.
    """
    _run(bbt_ipt.bake, prompt=prompt or SAMPLE_PROMPT, **flags)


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
    run = partial(function, out=out or True, **options.given(flags))
    try:
        tuned = run()
    except KeyboardInterrupt:
        can_finish = "finish" in flags and flags["optimizer"] != "adam" and not flags.get("backprop")
        if not (can_finish and _agrees("\nFinish the run with the best result so far?")):
            raise
        tuned = run(finish=True)
    writes_text = tuned.record["framing"]["kind"] == "generation"
    folder = shlex.quote(str(tuned.folder))
    next_step = f"bbt-ipt chat {folder}" if writes_text else f"bbt-ipt predict {folder} FILE"
    if as_json:
        console.print_json(tuned.record)
    for line in tuned.summary() if writes_text or not as_json else tuned.record["notes"]:
        console.say(line, err=as_json)
    if flags.get("data", "") is None and not as_json:
        console.say("The sample task is model-written and model-labelled: a demonstration, not a measure of quality.")
    console.say(f"Saved in {tuned.folder}. Next: {next_step}", err=as_json)


def _agrees(question: str) -> bool:
    """Only someone at a terminal can be asked."""
    with suppress(click.Abort):
        return sys.stdin.isatty() and sys.stderr.isatty() and click.confirm(question, default=True, err=True)
    return False


def _show_estimate(as_json: bool, resume: bool, optimizer: str | None = None, **flags: Any) -> None:
    flags.pop("finish", None)
    method = "lora" if flags.pop("backprop", None) else optimizer
    estimate = bbt_ipt.estimate(**options.given({"method": method} | flags))
    if as_json:
        return console.print_json(estimate)
    console.say("{train:,} training, {dev:,} dev and {test:,} test rows.".format(**estimate["rows"]))
    unused = estimate["rows"]["unused"]
    if unused:
        console.say(unused_rows(unused))
    said = in_short(estimate["seconds"], estimate["memory_mb"], estimate["own_memory_mb"])
    console.say(f"{said} {estimate['quicker'] or ''}".strip())
