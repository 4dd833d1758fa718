"""The README's table and chart, from the figures that `unseen.py` keeps."""

import json
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import click

from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.reports import drawing
from experiments.reports.unseen import RESULTS, WITHOUT_SIBLING

OURS = {
    "adapter-surrogate": "ist",
    "random-adapter-surrogate": "ist --subspace random",
    "prompt-surrogate": "ist --tune prompt",
    "readout": "the readout alone",
}
RIVALS = {
    "setfit": "SetFit",
    "embedding-probe": "embedding probe",
    "lora": "LoRA",
    "prompt-tuning": "prompt tuning",
    "mezo": "MeZO",
    "bbt": "BBT",
    "in-context": "in-context",
    "calibrated": "calibrated zero-shot",
}


class Line(NamedTuple):
    name: str
    is_ours: bool
    score: float
    without_sibling: float
    other_score: float | None
    """Ours without the readout, or a rival's with it."""
    seconds: float
    megabytes: float
    backward: float


def lines_of(runs: list[dict]) -> list[Line]:
    """Seed 0 for all, as the slow methods have no other. A rival stands as its authors made it, without our head."""
    runs, lines = [run for run in runs if run["seed"] == 0 and run["kind"] == "classification"], []
    for method, name in (OURS | RIVALS).items():
        own = [run for run in runs if run["method"] == method]
        if len(own) < len({run["task"] for run in runs}):
            continue
        main, other = ("score", "tuned") if method in OURS else ("tuned", "score")
        lines.append(
            Line(
                name=name,
                is_ours=method in OURS,
                score=fmean(run[main] for run in own),
                without_sibling=fmean(run[main] for run in own if run["task"] in WITHOUT_SIBLING),
                other_score=fmean(run[other] for run in own) if "untuned_readout" in own[0] else None,
                seconds=fmean(run["seconds"] for run in own),
                megabytes=max(run["peak_memory_mb"] for run in own),
                backward=fmean(run["backward_examples"] for run in own),
            )
        )
    return sorted(lines, key=lambda line: -line.score)


def table(lines: list[Line]) -> str:
    def other(own: Line, is_ours: bool) -> str:
        return f"{own.other_score:.1f}" if own.other_score is not None and own.is_ours == is_ours else ""

    columns = {
        "Method": [own.name + " (ours)" * own.is_ours for own in lines],
        "Score": [f"{own.score:.1f}" for own in lines],
        "Without a sibling": [f"{own.without_sibling:.1f}" for own in lines],
        "Without the readout": [other(own, True) for own in lines],
        "With our readout": [other(own, False) for own in lines],
        "Seconds": [f"{own.seconds:,.0f}" for own in lines],
        "Peak MB": [f"{own.megabytes:,.0f}" for own in lines],
        "Backward passes": [f"{own.backward:,.0f}" for own in lines],
    }
    filled = {name: cells for name, cells in columns.items() if any(cells)}
    return markdown_table(list(filled), [list(row) for row in zip(*filled.values(), strict=True)])


def draw(lines: list[Line], path: Path) -> None:
    with drawing.figure(8, 4) as figure:
        score, time = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
        names, colours = [own.name for own in lines], [drawing.COLOURS[0 if own.is_ours else 7] for own in lines]
        score.scatter([own.score for own in lines], names, c=colours, zorder=2)
        for own in lines:
            score.annotate(f"{own.score:.1f}", (own.score, own.name), (6, -3), textcoords="offset points")
        time.bar_label(time.barh(names, [own.seconds for own in lines], 0.5, color=colours), fmt="%.0f", padding=3)
        score.invert_yaxis()
        score.margins(x=0.16)
        score.grid(axis="y", alpha=0.25)
        score.set_xlabel("mean test score on ten unseen tasks (ours in blue)")
        time.margins(x=0.15)
        time.set_xlabel("seconds a run, on one core")
        drawing.save(figure, path)


@click.command(help=__doc__)
@click.option("--results", type=Path, default=RESULTS / "rivals.jsonl")
def main(results: Path) -> None:
    lines = lines_of(list(map(json.loads, results.read_text().splitlines())))
    files.write_text(results.with_name("headline.md"), table(lines) + "\n")
    draw(lines, results.with_name("headline.png"))
    click.echo(table(lines))


if __name__ == "__main__":
    main()
