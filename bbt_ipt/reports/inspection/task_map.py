"""The paper's map of a subspace: task codes by PCA, with tuned runs among them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Annotation

from bbt_ipt.core.markup import one_line
from bbt_ipt.core.progress import log
from bbt_ipt.reports import drawing
from bbt_ipt.reports.comparison.reading import find_runs
from bbt_ipt.subspaces.subspace import Subspace

_NEAREST = 3
_LABEL_SPOTS = [(side, height) for height in sorted(range(96, -97, -8), key=abs) for side in (6, -6)]
"""In points from a marker, nearest first. Runs that keep their start all lie on one marker, and need the far spots."""


def _plane(subspace: Subspace, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points on the codes' first two principal components, and those components' shares of variance."""
    centre = subspace.codes.mean(0)
    _, singular, axes = np.linalg.svd(subspace.codes - centre, full_matrices=False)
    missing = max(0, 2 - len(singular))
    shares = np.pad(singular**2 / max((singular**2).sum(), 1e-12), (0, missing))[:2]
    return (points - centre) @ np.pad(axes, ((0, missing), (0, 0)))[:2].T, shares


def place_runs(subspace: Subspace, folders: Sequence[str | Path]) -> list[dict[str, Any]]:
    results, _ = find_runs(folders)
    inside = [result for result in results if result.subspace and result.subspace.checksum == subspace.checksum]
    if len(inside) < len(results):
        log.info(
            "%d of the %d runs were not tuned in this subspace, and are left off.",
            len(results) - len(inside),
            len(results),
        )
    placed = []
    for result in inside:
        distances = np.linalg.norm(subspace.codes - result.z[: subspace.dim], axis=1)
        nearest = [
            {"task": subspace.tasks[n].name, "distance": float(distances[n])} for n in distances.argsort()[:_NEAREST]
        ]
        placed.append(
            {
                "task": result.task,
                "method": result.method,
                "seed": result.seed,
                "z": result.z[: subspace.dim],
                "nearest": nearest,
            }
        )
    return placed


def draw(subspace: Subspace, placed: Sequence[dict[str, Any]], path: Path) -> None:
    drawing.check_image_path(path)
    points, shares = _plane(subspace, np.vstack([subspace.codes, *(run["z"] for run in placed)]))
    names = [task.name for task in subspace.tasks]
    categories = [task.category or task.kind for task in subspace.tasks]
    with drawing.figure(11, 7) as figure:
        axes = figure.subplots()
        legend = {}
        for number, (category, _) in enumerate(Counter(categories).most_common()):
            of_the_category = points[: len(names)][[category == other for other in categories]]
            style = drawing.style(number)
            (legend[one_line(category)],) = axes.plot(*of_the_category.T, ls="", ms=7, **style)
        for run, point in zip(placed, points[len(names) :], strict=True):
            nearest = points[names.index(run["nearest"][0]["task"])]
            (legend["to its nearest task"],) = axes.plot(*np.array([point, nearest]).T, ":", color="grey", lw=0.9)
            (legend["tuned run"],) = axes.plot(*point, "*", color="black", ms=11)
        axes.set(
            xlabel=f"first component ({shares[0]:.0%} of variance)",
            ylabel=f"second component ({shares[1]:.0%})",
        )
        axes.set_title(one_line(f"Task codes in {subspace.dim} dimensions, {subspace.model.name}"), loc="left")
        axes.margins(0.12)
        figure.legend(legend.values(), legend, loc="outside right upper")
        _label_points(axes, [*names, *(f"{run['task']} ({run['method']})" for run in placed)], points)
        drawing.save(figure, path)


def _label_points(axes: Axes, names: Sequence[str], points: np.ndarray) -> None:
    """Each label takes the first spot around its point that no earlier label covers."""
    axes.figure.draw_without_rendering()  # type: ignore[union-attr]
    placed: list[Annotation] = []
    for name, point in zip(names, points, strict=True):
        label = axes.annotate(one_line(name), point, (0, 0), textcoords="offset points", fontsize=7, va="center")
        label.set_in_layout(False)
        taken = [other.get_window_extent() for other in placed]
        for x, y in _LABEL_SPOTS:
            label.set(position=(x, y), ha="left" if x > 0 else "right")
            if not label.get_window_extent().count_overlaps(taken):
                break
        placed.append(label)
        if abs(y) > 8:
            line = {"arrowstyle": "-", "color": "silver", "lw": 0.5}
            axes.annotate("", point, (x, y), textcoords="offset points", arrowprops=line, zorder=1).set_in_layout(False)
