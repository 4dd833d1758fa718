"""The table and the picture of the optimization gap."""

from pathlib import Path
from statistics import fmean
from typing import Any

from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.reports import drawing
from experiments.jobs import records
from experiments.jobs.records import Figures

PAIRS = "Unseen pairs of learned styles"
UNSEEN_STYLES = "Styles that MSF never saw"
CODES = "MSF's own codes"
START = "The best mix of codes"
CMA = "CMA-ES from that mix"
CMA_FROM_THE_CENTRE = "CMA-ES from the centre"
ADAM = "Adam from the centre"
MEASURED = "CMA-ES with measured directions"
RANDOM = "CMA-ES in a random subspace"
_SEARCHES = (START, CMA, CMA_FROM_THE_CENTRE, ADAM, MEASURED, RANDOM)
_COSTS = {"passes": "Passes over the examples", "seconds": "Seconds"}
_COLUMNS = {
    "score": "New prompts passed",
    "in_style": "In the style, harmed or not",
    **_COSTS,
    "late_gain": "Share of the gain from the last third",
}


def write(runs: list[Figures], results: Path) -> None:
    rows = [
        [*arm.values(), *(records.mean_of(runs, figure, **arm) for figure in _COLUMNS)]
        for arm in records.distinct(runs, "setting", "arm")
    ]
    table = markdown_table(["Setting", "Method", *_COLUMNS.values()], rows)
    files.write_text(results.with_suffix(".md"), table + "\n")
    with drawing.figure(8, 5.6) as drawn:
        grid = drawn.subplots(2, 2, sharey=True)
        for row, cost in zip(grid, _COSTS, strict=True):
            for axes, setting in zip(row, (PAIRS, UNSEEN_STYLES), strict=True):
                _draw(axes, [run for run in runs if run["setting"] == setting], cost)
            row[0].set_ylabel("New prompts passed, %")
        grid[0, 0].set_title(PAIRS)
        grid[0, 1].set_title(UNSEEN_STYLES)
        drawn.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
        drawing.save(drawn, results.with_suffix(".png"))


def _draw(axes: Any, runs: list[Figures], cost: str) -> None:
    """A large mark is a method's mean, and the small ones are its runs."""
    known = [run["score"] for run in runs if run["arm"] == CODES]
    if known:
        axes.axhline(fmean(known), color="black", linestyle="--", linewidth=1, label=CODES)
    for number, arm in enumerate(_SEARCHES):
        points = [(run[cost], run["score"]) for run in runs if run["arm"] == arm and cost in run]
        if points:
            costs, scores = zip(*points, strict=True)
            axes.scatter(costs, scores, s=12, alpha=0.35, linewidths=0, **drawing.style(number))
            axes.scatter(fmean(costs), fmean(scores), s=70, label=arm, **drawing.style(number))
    axes.set(xlabel=_COSTS[cost], ylim=(-5, 105))
    axes.set_xlim(left=0)
