"""Puts figures to the map: how often a task's nearest neighbour is of its own sort, and how often by chance."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from bbt_ipt.reports.comparison.reading import task_type


def agreement(codes: Sequence[Sequence[float]], sorts: Sequence[Hashable]) -> dict[str, float]:
    distances = cdist(codes, codes)
    np.fill_diagonal(distances, np.inf)
    alike = sum(sorts[own] == sorts[nearest] for own, nearest in enumerate(distances.argmin(1)))
    by_chance = sum(sorts.count(sort) - 1 for sort in sorts) / (len(sorts) - 1)
    return {"tasks": len(sorts), "alike": alike, "by_chance": by_chance}


def of_map(inspected: dict[str, Any]) -> list[dict[str, Any]]:
    """From what `inspect` says of a subspace, with one run placed for each unseen task."""
    seen = [task["code"] for task in inspected["tasks"]]
    unseen = [run["z"] for run in inspected["runs"]]
    categories = [task["category"] or task["kind"] for task in inspected["tasks"]]
    types = [task_type(task["category"], task["kind"]) for task in inspected["tasks"]]
    return [
        {"sort": "classification or not", **agreement(seen, types)},
        {"sort": "category", **agreement(seen, categories)},
        {"sort": "seen or unseen", **agreement(seen + unseen, [True] * len(seen) + [False] * len(unseen))},
    ]
