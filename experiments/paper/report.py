"""An experiment's table and figure."""

from pathlib import Path
from typing import Any

from bbt_ipt import drawing, files
from bbt_ipt.comparison.tables import number, with_spread
from bbt_ipt.markup import markdown_table


def write_table(rows: list[dict[str, Any]], path: Path) -> None:
    lines = [
        [
            row["arm"], row["method"], with_spread(row["e_abs"], row.get("spread")),
            *(number(row.get(key), "{:.0f}%") for key in ("e_rel", "e_rel_fine_tuning", "gain_recovered")),
        ]
        for row in rows
    ]  # fmt: skip
    header = ["arm", "method", "E_abs", "E_rel", "E_rel (fine-tuning)", "gain recovered"]
    files.write_text(path, markdown_table(header, lines) + "\n")


def draw_scores(title: str, rows: list[dict[str, Any]], path: Path) -> None:
    arms, methods = (list(dict.fromkeys(row[key] for row in rows)) for key in ("arm", "method"))
    with drawing.figure(9, 1.4 + 0.14 * len(arms) * (len(methods) + 1)) as figure:
        axes = figure.subplots()
        for order, method in enumerate(methods):
            own = [row for row in rows if row["method"] == method]
            places = [arms.index(row["arm"]) + 0.7 * ((order + 0.5) / len(methods) - 0.5) for row in own]
            spreads = [row.get("spread") or 0 for row in own]
            axes.errorbar(
                [row["e_abs"] for row in own], places, xerr=spreads, ls="", label=method, **drawing.style(order)
            )
        axes.set_yticks(range(len(arms)), arms)
        axes.set(ylim=(len(arms) - 0.5, -0.5), xlabel="mean test score; bars show the spread over seeds")
        axes.set_title(title, loc="left")
        axes.hlines([n + 0.5 for n in range(len(arms) - 1)], 0, 1, "lightgrey", transform=axes.get_yaxis_transform())
        figure.legend(loc="outside right upper")
        drawing.save(figure, path)
