"""Figures, drawn without pyplot so that no global state is touched."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError

COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#7a5195",
    "#555555",
    "#8c6d31",
    "#b5b500",
)
MARKERS = "osD^vPhX<"
_STYLE = {
    "text.parse_math": False,  # a $ in a task's name is a $
    "svg.fonttype": "none",
    "svg.hashsalt": "bbt-ipt",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "savefig.dpi": 130,
}


@contextmanager
def figure(width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        yield Figure(figsize=(width, height), layout="constrained")


def style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def as_svg(drawn: Figure) -> str:
    text = io.StringIO()
    drawn.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def check_image_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BbtIptError(f"Cannot draw into {path}. Give a name that ends in .png, .svg or .pdf.")


def save(drawn: Figure, path: Path) -> None:
    with files.replacing(path) as scratch:
        drawn.savefig(scratch, format=path.suffix[1:].lower())
