"""An experiment's tables and figure."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bbt_ipt.core.markup import markdown_table
from bbt_ipt.reports import drawing
from bbt_ipt.reports.comparison.tables import number, with_spread
from experiments.paper.definitions import METHODS, Arm
from experiments.paper.study import Study

_COLUMNS = {
    "E_rel": ("e_rel", "{:.0f}%"),
    "E_rel (fine-tuning)": ("e_rel_fine_tuning", "{:.0f}%"),
    "gain recovered": ("gain_recovered", "{:.0f}%"),
    "training loss": ("train_loss", "{:.2f}"),
}


def scale_of(study: Study, arms: list[Arm], rows: list[dict[str, Any]]) -> dict[str, Any]:
    def each(values: Iterable[object]) -> str:
        return " or ".join(map(str, dict.fromkeys(values)))

    size = study.size
    return {
        "model": each(arm.space.model for arm in arms),
        "tuned": f"{size.tune}s",
        "tasks in MSF": each(len(study.seen(arm.space)) for arm in arms),
        "tasks an arm": each(len(row["scores"]) for row in rows),
        "shots": each(arm.shots for arm in arms),
        "seeds": each(len(arm.seeds) for arm in arms),
        "evaluations": f"{size.budget}, and {size.adam_budget} for adam" if size.adam_budget else size.budget,
        "test rows at most": size.test_rows or "all",
        "tokens a text at most": size.max_tokens,
        "calibrated": "yes" if size.adapts else "no",
    }


def findings_table(findings: list[dict[str, Any]]) -> str:
    lines = [
        [
            own["claim"],
            f"{own['effect']:+.1f}",
            "{:+.1f} to {:+.1f}".format(*own["interval"]) if own["interval"] else "",
            own["verdict"],
        ]
        for own in findings
    ]
    return markdown_table(["claim", "effect in points", "95% interval", "verdict"], lines) + "\n"


def scores_table(rows: list[dict[str, Any]]) -> str:
    columns = {title: own for title, own in _COLUMNS.items() if any(row.get(own[0]) is not None for row in rows)}
    lines = [
        [
            row["arm"],
            row["method"],
            with_spread(row["e_abs"], row.get("spread")),
            with_spread(row["gain"], row["gain_error"]),
            *(number(row.get(key), pattern) for key, pattern in columns.values()),
        ]
        for row in rows
    ]
    return markdown_table(["arm", "method", "E_abs", "over zero-shot ± standard error", *columns], lines) + "\n"


def msf_table(rows: list[dict[str, Any]]) -> str:
    lines = [[row["prompt"], number(row["e_abs"]), with_spread(row["gain"], row["gain_error"])] for row in rows]
    return markdown_table(["prompt in MSF", "mean dev score", "over its own ± standard error"], lines) + "\n"


def neighbours_table(rows: list[dict[str, Any]]) -> str:
    lines = [[row["sort"], row["tasks"], row["alike"], number(row["by_chance"])] for row in rows]
    return markdown_table(["sort", "tasks", "nearest neighbour is alike", "by chance"], lines) + "\n"


def draw_scores(title: str, rows: list[dict[str, Any]], path: Path) -> None:
    """Gains on the left. On the right the training loss, which is far less noisy; or the spread, given seeds."""
    arms = list(dict.fromkeys(row["arm"] for row in rows))
    methods = sorted({row["method"] for row in rows}, key=METHODS.index)
    has_seeds = any(row.get("spread") for row in rows)
    key, label = ("spread", "standard deviation over seeds") if has_seeds else ("train_loss", "lowest training loss")
    with drawing.figure(10, 1.6 + 0.12 * len(arms) * (len(methods) + 1)) as figure:
        gains, beside = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
        for order, method in enumerate(methods):
            own = [row for row in rows if row["method"] == method]
            places = [arms.index(row["arm"]) + 0.8 * ((order + 0.5) / len(methods) - 0.5) for row in own]
            style = drawing.style(METHODS.index(method)) | {"ls": "", "ms": 5}
            errors = [row["gain_error"] or 0 for row in own]
            gains.errorbar([row["gain"] for row in own], places, xerr=errors, label=method, **style)
            beside.plot([row.get(key) for row in own], places, **style)
        gains.axvline(0, color="lightgrey", zorder=0)
        gains.set_yticks(range(len(arms)), arms)
        gains.set(ylim=(len(arms) - 0.5, -0.5), xlabel="test score over zero-shot's ± standard error over tasks")
        gains.set_title(title, loc="left")
        beside.set_xlabel(label)
        for axes in (gains, beside):
            for border in range(1, len(arms)):
                axes.axhline(border - 0.5, color="lightgrey", lw=0.8)
        figure.legend(loc="outside right upper")
        drawing.save(figure, path)
