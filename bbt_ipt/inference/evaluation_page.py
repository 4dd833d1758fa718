"""An evaluation as one self-contained HTML page."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from bbt_ipt.core import files

_MOST_PICTURED = 30
_MOST_WRONG_ROWS = 100


def pictured_labels(labels: Sequence[str], confusion: Counter[tuple[str, str]]) -> list[str]:
    """All if they fit. Else those of the most confused pairs, each near those that it is confused with."""
    if len(labels) <= _MOST_PICTURED:
        return list(labels)
    pairs = (pair for pair, _ in confusion.most_common() if pair[0] != pair[1])
    return _neighbouring(list(dict.fromkeys(label for pair in pairs for label in pair))[:_MOST_PICTURED], confusion)


def _neighbouring(labels: Sequence[str], confusion: Counter[tuple[str, str]]) -> list[str]:
    linked = np.array([[confusion[a, b] + confusion[b, a] > 0 for b in labels] for a in labels])
    return [labels[n] for n in reverse_cuthill_mckee(csr_array(linked), symmetric_mode=True)] if labels else []


def _picture(names: Sequence[str], confusion: Counter[tuple[str, str]], rows: dict[str, int]) -> dict[str, Any]:
    place = {name: number for number, name in enumerate(names)}
    cells = [
        {
            "y": place[label],
            "x": place[guess],
            "label": label,
            "guess": guess,
            "count": count,
            "share": count / rows[label],
        }
        for (label, guess), count in confusion.items()
        if label in place and guess in place
    ]
    return {"names": names, "cells": cells}


def as_html(
    data: dict[str, Any],
    wrong_rows: Sequence[dict[str, Any]],
    confusion: Counter[tuple[str, str]],
    side_by_side: Sequence[dict[str, Any]],
) -> str:
    rows = {figures["label"]: figures["rows"] for figures in data["labels"]}
    labels = list(rows)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(files.DATA / "pages"), autoescape=True)
    return environment.get_template("evaluation.html").render(
        **data,
        side_by_side=side_by_side,
        digits="%.2f" if "rewards" in data else "%.1f",
        weakest_first=sorted(data["labels"], key=lambda own: (not own["rows"], own["f1"])),
        close_up=_picture(pictured_labels(labels, confusion), confusion, rows),
        whole=_picture(labels, confusion, rows) if len(labels) > _MOST_PICTURED else None,
        wrong_rows=wrong_rows[:_MOST_WRONG_ROWS],
    )
