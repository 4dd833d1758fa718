"""A comparison as one self-contained HTML page."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jinja2

from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.reports.comparison import charts
from bbt_ipt.reports.comparison.grouping import Group
from bbt_ipt.reports.comparison.reading import FROZEN_BACKWARD_PRICE, TRAINED_BACKWARD_PRICE
from bbt_ipt.reports.comparison.tables import tables_of
from bbt_ipt.reports.drawing import as_svg
from bbt_ipt.store.runs import read_predictions


def as_html(groups: Sequence[Group], figures: Sequence[dict[str, Any]], notes: Sequence[str]) -> str:
    sections = [
        {
            "title": group.title,
            "tables": list(tables_of(figure)),
            "verdict": figure["verdict"],
            "cautions": figure["cautions"],
            "answers": [table for task in group.tasks if (table := _answers(group, task))],
            "score_against_cost": charts.score_against_cost(group, figure, as_svg),
            "differences": [
                charts.differences(group, figure, name, as_svg) for name in charts.compared_methods(figure)
            ],
            "progress": [chart for task in group.tasks if (chart := charts.progress(group, task, as_svg))],
        }
        for group, figure in zip(groups, figures, strict=True)
    ]
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(files.DATA / "pages"), autoescape=True)
    prices = {"frozen": FROZEN_BACKWARD_PRICE, "trained": TRAINED_BACKWARD_PRICE}
    return environment.get_template("comparison.html").render(sections=sections, notes=notes, prices=prices)


def _answers(group: Group, task: str) -> dict[str, Any] | None:
    """The first few test prompts, with each method's answers from its lowest seed."""
    by_method: dict[str, list[tuple[str, str, str]]] = {}
    for name in group.methods:
        runs = group.cell(task, name)
        with suppress(BbtIptError):  # a comparison needs no more of a run than its record
            examples = read_predictions(runs[min(runs)].folder).shown if runs else []
            by_method |= {name: examples} if examples else {}
    if not by_method:
        return None
    first = next(iter(by_method.values()))
    rows = [
        [
            prompt,
            before,
            *(next((after for asked, _, after in examples if asked == prompt), "") for examples in by_method.values()),
        ]
        for prompt, before, _ in first
    ]
    return {"task": task, "header": ["Prompt", "Untuned", *by_method], "rows": rows}
