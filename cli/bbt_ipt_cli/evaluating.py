"""bbt-ipt evaluate"""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

import bbt_ipt
from bbt_ipt_cli import console, options

_SHOWN_LABELS, _SHOWN_PAIRS = 20, 10


@click.command()
@click.argument("run")
@click.argument("file")
@click.option(
    "--errors", "--csv", type=options.PATH, metavar="FILE", help="The wrong rows as CSV, most confident first."
)
@click.option(
    "--html", type=options.PATH, metavar="FILE", help="One self-contained page of the confusions or the answers."
)
@options.text_column
@options.label_column
@options.no_header
@options.encoding
@options.answering
@options.placement
@options.as_json
def evaluate(run: str, file: str, errors: Path | None, html: Path | None, as_json: bool, **flags: Any) -> None:
    """Score a run on the labelled rows of FILE, overall and for each label."""
    outputs: dict[Any, Path] = options.given({"csv": errors, "html": html})
    reading = {name: flags.pop(name) for name in ("text_columns", "label_column", "header", "encoding")}
    with closing(bbt_ipt.load(run, **options.given(flags))) as tuned:
        for path in outputs.values():
            tuned.check_output(path, file)
        evaluation = tuned.evaluate(file, **options.given(reading))
    for form, path in outputs.items():
        evaluation.write(form, path)
        console.say(f"Wrote {path}", err=True)
    (console.print_json if as_json else _show)(evaluation.data)


def _show(data: dict[str, Any]) -> None:
    if labels := sorted(data["labels"], key=lambda own: (not own["rows"], own["f1"])):
        rows = [
            [own["label"], *(f"{own[key]:.1f}" for key in ("precision", "recall", "f1")), own["rows"]] for own in labels
        ]
        title = (
            f"The {_SHOWN_LABELS} weakest labels; --html has all"
            if len(rows) > _SHOWN_LABELS
            else "Labels, the weakest first"
        )
        console.print_table(title, ["label", "precision", "recall", "F1", "rows"], rows[:_SHOWN_LABELS])
    if pairs := data["confused"][:_SHOWN_PAIRS]:
        console.print_table(
            "The most confused pairs", ["label", "taken for", "rows"], [list(own.values()) for own in pairs]
        )
    score, low, high = (f"{value:.{1 + ('rewards' in data)}f}" for value in (data["score"], *data["interval"]))
    wrong = "fell short of the best" if "rewards" in data else f"{'is' if data['wrong'] == 1 else 'are'} wrong"
    console.say(
        f"{data['metric']} is {score} (95% interval {low} to {high}) on {data['rows']:,} rows, "
        f"of which {data['wrong']:,} {wrong}."
    )
    for name, mean in data.get("rewards", {}).items():
        console.say(f"The reward {name} is {'n/a' if mean is None else format(mean, '.2f')}.")
    if data.get("cut"):
        console.say(f"{data['cut']} of the answers were cut. --max-new-tokens allows more.")
