"""bbt-ipt ist and bbt-ipt baseline"""

from pathlib import Path
from typing import Any

import click

import bbt_ipt
from bbt_ipt.core.progress import in_words
from bbt_ipt.core.settings import RunSettings
from bbt_ipt.tuning.methods import baseline_names, optimizer_names, row_or_search
from bbt_ipt_cli import options

_shared = options.group(
    options.test,
    options.seed,
    options.tuning,
    options.steps,
    options.reading,
    options.placement,
    options.cuda_graphs,
    click.option("--dry-run", is_flag=True, help="Print an estimate of the time, and stop."),
    options.output,
)


@click.command()
@click.argument("data", metavar="[TASK]", required=False)
@click.option("--optimizer", metavar="NAME", help=f"{', '.join(optimizer_names())}.  [default: surrogate]")
@click.option("--init", metavar="RUN", help="Go on from this run's point, in its subspace.")
@options.search
@_shared
def ist(**flags: Any) -> None:
    """Tune a task in a subspace, with forward passes only (unless --optimizer adam).

    TASK is a CSV, TSV, JSON, JSON Lines, xlsx or Parquet file, a task folder, a saved data set or
    hf:OWNER/NAME/CONFIG. Without one, a small sample task is tuned.
    """
    _run(bbt_ipt.tune, **flags)


@click.command()
@click.argument("data", metavar="[TASK]", required=False)
@click.option("--method", type=click.Choice(baseline_names()), required=True)
@click.option("--init", metavar="RUN", help="Start prompt tuning from this run's prompt.")
@options.setting(RunSettings, "--probe-model", str, "The encoder of the embedding probe or SetFit.")
@click.option("--budget", type=int, help="Evaluations of bbt.  [default: 1200]")
@click.option("--dim", type=int, help="Dimensions of bbt's projection.  [default: 500]")
@click.option("--population", type=int, help="Points in a generation of bbt.  [default: 20]")
@click.option("--step-size", type=float, help="The first step of bbt.")
@_shared
def baseline(**flags: Any) -> None:
    """Run a baseline on the shots that ist gets."""
    _run(bbt_ipt.baseline, **flags)


def _run(function: Any, out: Path | None, as_json: bool, dry_run: bool, **flags: Any) -> None:
    from bbt_ipt_cli import console

    if dry_run:
        return _show_estimate(as_json, **flags)
    tuned = function(out=out or True, **options.given(flags))
    if as_json:
        console.print_json(tuned.record)
        console.say(" ".join([*tuned.record["notes"], f"Saved in {tuned.folder}"]), err=True)
        return
    show_run(tuned.record)
    if flags["data"] is None:
        console.say("The sample task is model-written and model-labelled: a demonstration, not a measure of quality.")
    console.say(f"Saved in {tuned.folder}. Next: bbt-ipt predict {tuned.folder} FILE")


def _show_estimate(as_json: bool, resume: bool, optimizer: str | None = None, **flags: Any) -> None:
    from bbt_ipt_cli import console

    estimate = bbt_ipt.estimate(**options.given({"method": optimizer} | flags))
    if as_json:
        return console.print_json(estimate)
    console.say("{train:,} training, {dev:,} dev and {test:,} test rows.".format(**estimate["rows"]))
    if unused := estimate["rows"]["unused"]:
        console.say(f"{unused:,} labelled rows go unused. --shots all uses every row.")
    console.say(f"Estimated time: {in_words(estimate['seconds'])}. {estimate['quicker'] or ''}".strip())


def show_run(record: dict[str, Any]) -> None:
    from bbt_ipt_cli import console

    rows, cost = record["rows"], record["cost"]
    if rows["test"]:
        _show_scores(record)
    evaluations = "1 evaluation" if cost["evaluations"] == 1 else f"{cost['evaluations']} evaluations"
    console.say(
        f"{evaluations} on {rows['train']} rows; {cost['forward_examples']:,} forward and "
        f"{cost['backward_examples']:,} backward examples; {cost['seconds']:.0f} s, {cost['peak_memory_mb']:,.0f} MB."
    )
    for note in record["notes"]:
        console.say(note)
    if weakest := record.get("weakest_labels"):
        console.say(f"Weakest labels by F1: {', '.join(f'{label} ({f1:.0f})' for label, f1 in weakest.items())}.")


def _show_scores(record: dict[str, Any]) -> None:
    from bbt_ipt_cli import console

    rows = record["rows"]
    title = f"{record['task']} ({record['framing']['kind']}) by {record['method']}, {record['model']['name']}"
    ladder = record.get("ladder") or {"tuned": record["test_score"]}
    rungs = {
        "untuned": [ladder.get("untuned"), ladder.get("untuned_readout")],
        "tuned": [ladder["tuned"], ladder.get("tuned_readout")],
    }
    row = row_or_search(record["method"])
    if not row.tunes and ladder.get("untuned") in (None, ladder["tuned"]):
        rungs = {"untuned" if ladder.get("untuned") is not None else record["method"]: rungs["tuned"]}
    header = [f"{record['metric']} on {rows['test']} test rows", "calibrated" if record["calibration"] else "alone"]
    header += ["with the readout"] * (ladder.get("tuned_readout") is not None)
    shown = [[name, *(f"{x:.1f}" for x in own if x is not None)] for name, own in rungs.items() if own[0] is not None]
    console.print_table(title, header, shown)
    console.say(f"The result scores {record['test_score']:.1f}.")
    if row.tunes:
        console.say(
            f"Tuning took {'dev' if rows['dev'] else 'the training rows'} from {record['start_dev_score']:.1f} to "
            f"{record['dev_score']:.1f}, and test from {record['start_score']:.1f} to {ladder['tuned']:.1f}"
            + (f" ({record['uncalibrated']['test_score']:.1f} without calibration)." if record["calibration"] else ".")
        )
