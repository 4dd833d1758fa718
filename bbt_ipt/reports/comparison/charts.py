"""A comparison's charts. Each is handed, still open, to a function that writes it."""

import re
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from bbt_ipt.core.markup import one_line
from bbt_ipt.measures.selection import chosen
from bbt_ipt.reports import drawing
from bbt_ipt.reports.comparison.grouping import Group
from bbt_ipt.reports.comparison.reading import ComparedRun

_COST = "cost (forward passes of one row)"
Written = TypeVar("Written")


def _legend(figure: Figure, names: list[str], shown: set[str]) -> None:
    handles = {one_line(name): Line2D([], [], **drawing.style(n)) for n, name in enumerate(names) if name in shown}
    figure.legend(handles.values(), handles, loc="outside right upper")


def _label(axes: Axes, title: str, measure: str) -> None:
    axes.set(xlabel=_COST, ylabel=measure)
    axes.set_title(one_line(title), loc="left")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)


def _curves(run: ComparedRun) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cost, the lowest training loss so far, and the dev score of the point chosen so far."""
    history = run.history
    cost = [run.priced(check.spent) for check in history]
    losses = np.minimum.accumulate(np.array([check.train_loss for check in history]))
    return (
        np.array(cost),
        losses,
        np.array([history[chosen(history[: n + 1])].dev_score for n in range(len(history))]),
    )


def progress(group: Group, task: str, write: Callable[[Figure], Written]) -> Written | None:
    """Thin lines are single seeds."""
    names = list(group.methods)
    of_the_task = [run for run in group.results if run.task == task and run.history]
    if not of_the_task:
        return None
    with drawing.figure(10, 3) as figure:
        left, right = figure.subplots(1, 2)
        for run in of_the_task:
            cost, *series = _curves(run)
            for axes, values in zip((left, right), series, strict=True):
                style = drawing.style(names.index(run.name))
                if not run.row.tunes:
                    axes.plot(cost[-1], values[-1], ms=6, alpha=0.85, **style)
                else:
                    axes.plot(cost, values, drawstyle="steps-post", lw=1.2, ms=3, alpha=0.85, **style)
        _label(left, task, "training loss")
        _label(right, "", "dev score")
        _legend(figure, names, {run.name for run in of_the_task})
        return write(figure)


def score_against_cost(group: Group, figures: dict[str, Any], write: Callable[[Figure], Written]) -> Written | None:
    rows = [row for row in figures["summary"] if row["slice"] == "all" and row["e_abs"] is not None]
    if not rows:
        return None
    names = list(group.methods)
    with drawing.figure(10, 3.6) as figure:
        by_time, by_passes = figure.subplots(1, 2, sharey=True)
        for row in rows:
            runs = [run for run in group.results if run.name == row["method"]]
            costs = fmean(r.cost.seconds for r in runs), fmean(r.priced(r.cost.model_dump()) for r in runs)
            style = drawing.style(names.index(row["method"]))
            for axes, cost in zip((by_time, by_passes), costs, strict=True):
                axes.errorbar(cost, row["e_abs"], yerr=row["spread"], ms=8, capsize=3, **style)
        for axes, measure in ((by_time, "mean test score"), (by_passes, "")):
            axes.set_xscale("symlog", linthresh=1)  # zero-shot costs nothing
            _label(axes, "", measure)
            axes.set_xlim(0, 2 * max(1, axes.dataLim.xmax))
        by_time.set_xlabel("seconds a run")
        _legend(figure, names, {row["method"] for row in rows})
        return write(figure)


def compared_methods(figures: dict[str, Any]) -> list[str]:
    """Those that get a chart of their differences."""
    return list(dict.fromkeys(pair["gradient_free"] for pair in figures["paired"] if pair["shown"]))


def differences(group: Group, figures: dict[str, Any], method: str, write: Callable[[Figure], Written]) -> Written:
    pairs = [pair for pair in figures["paired"] if pair["gradient_free"] == method and pair["shown"]]
    names = list(group.methods)
    tasks = group.tasks
    with drawing.figure(10, 1.5 + len(tasks) * (0.2 + 0.05 * len(pairs))) as figure:
        axes = figure.subplots()
        for number, pair in enumerate(pairs):
            shift = 0.6 * ((number + 0.5) / len(pairs) - 0.5)
            places = [tasks.index(task) + shift for task in pair["by_task"]]
            style = drawing.style(names.index(pair["against"]))
            axes.plot(list(pair["by_task"].values()), places, ls="", **style)
        axes.axvline(0, color="black", lw=0.8)
        axes.set_yticks(range(len(tasks)), [one_line(task) for task in tasks])
        axes.set(
            ylim=(len(tasks) - 0.5, -0.5),
            xlabel=one_line(f"points by which {method} is ahead of each method"),
        )
        axes.grid(alpha=0.25)
        _legend(figure, names, {pair["against"] for pair in pairs})
        return write(figure)


def save_all(group: Group, figures: dict[str, Any], folder: Path, prefix: str) -> None:
    def saving(name: str) -> Callable[[Figure], None]:
        def save(figure: Figure) -> None:
            for suffix in ("pdf", "png"):
                drawing.save(figure, folder / f"{prefix}{name}.{suffix}")

        return save

    def plain(number: int, name: str) -> str:
        return f"{number}-{re.sub('[^A-Za-z0-9]+', '-', name)[:60].strip('-')}"

    score_against_cost(group, figures, saving("score-against-cost"))
    for number, method in enumerate(compared_methods(figures), 1):
        differences(group, figures, method, saving(f"differences-{plain(number, method)}"))
    for number, task in enumerate(group.tasks, 1):
        progress(group, task, saving(f"progress-{plain(number, task)}"))
