"""bbt-ipt evaluate"""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

import bbt_ipt
from bbt_ipt_cli import console, options

_SHOWN_LABELS = 20
_SHOWN_PAIRS = 10


@click.command()
@click.argument("run")
@click.argument("file", required=False)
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
def evaluate(run: str, file: str | None, errors: Path | None, html: Path | None, as_json: bool, **flags: Any) -> None:
    """Score a run on the rows of FILE.

    Labels are scored one by one, JSON field by field, and other text beside its exact match. A run on a reward needs
    only prompts. A baked run is set against its prompt on FILE's questions, or on its own.
    """
    outputs: dict[Any, Path] = options.given({"csv": errors, "html": html})
    reading = {name: flags.pop(name) for name in ("text_columns", "label_column", "header", "encoding")}
    with closing(bbt_ipt.load(run, **options.given(flags))) as tuned:
        for path in outputs.values():
            tuned.check_output(path, file)
        evaluation = tuned.evaluate(file, **options.given(reading))
    for form, path in outputs.items():
        evaluation.write(form, path)
        console.say(f"Wrote {path}", err=True)
    if as_json:
        return console.print_json(evaluation.data)
    _show_labels(evaluation.data)
    for line in evaluation.summary():
        console.say(line)


def _show_labels(data: dict[str, Any]) -> None:
    labels = sorted(data["labels"], key=lambda own: (not own["rows"], own["f1"]))
    if labels:
        rows = [
            [label["label"], *(f"{label[key]:.1f}" for key in ("precision", "recall", "f1")), label["rows"]]
            for label in labels
        ]
        title = (
            f"The {_SHOWN_LABELS} weakest labels; --html has all"
            if len(rows) > _SHOWN_LABELS
            else "Labels, the weakest first"
        )
        console.print_table(title, ["label", "precision", "recall", "F1", "rows"], rows[:_SHOWN_LABELS])
    pairs = data["confused"][:_SHOWN_PAIRS]
    if pairs:
        console.print_table(
            "The most confused pairs", ["label", "taken for", "rows"], [list(pair.values()) for pair in pairs]
        )
