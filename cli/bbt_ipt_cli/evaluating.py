"""bbt-ipt evaluate"""

from pathlib import Path
from typing import Any

import click

import bbt_ipt
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt_cli import console, options

_SHOWN_LABELS, _SHOWN_PAIRS = 20, 10


@click.command()
@click.argument("run")
@click.argument("file")
@click.option(
    "--errors", "--csv", type=options.PATH, metavar="FILE", help="The wrong rows as CSV, most confident first."
)
@click.option("--html", type=options.PATH, metavar="FILE", help="One self-contained page with a confusion picture.")
@options.text_column
@options.label_column
@options.no_header
@options.encoding
@options.placement
@options.as_json
def evaluate(run: str, file: str, errors: Path | None, html: Path | None, as_json: bool, **flags: Any) -> None:
    """Score a run on the labelled rows of FILE, overall and for each label."""
    outputs: dict[Any, Path] = options.given({"csv": errors, "html": html})
    for path in outputs.values():
        if path.is_dir() or path.resolve() == Path(file).resolve():
            raise BbtIptError(f"{path} is a folder or the input file, which would be lost. Choose another name.")
    evaluation = bbt_ipt.evaluate(run, file, **options.given(flags))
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
    low, high = data["interval"]
    console.say(
        f"{data['metric']} is {data['score']:.1f} (95% interval {low:.1f} to {high:.1f}) on {data['rows']:,} rows, "
        f"of which {data['wrong']:,} {'is' if data['wrong'] == 1 else 'are'} wrong."
    )
