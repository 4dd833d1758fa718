"""Tables as Markdown, LaTeX and CSV."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from bbt_ipt.core import markup
from bbt_ipt.reports.comparison.reading import COSTS
from bbt_ipt.reports.comparison.tables import ReportTable


def as_markdown(tables: Sequence[ReportTable], notes: Sequence[str]) -> str:
    blocks = ["\n".join(f"- {markup.markdown(note)}" for note in notes)]
    for table in tables:
        blocks += [f"### {markup.markdown(table.title)}", markup.markdown_table(table.header, table.rows)]
        blocks.append(markup.markdown(table.note))
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(tables: Sequence[ReportTable], notes: Sequence[str]) -> str:
    def row(cells: Sequence[str]) -> str:
        # The braces keep a leading * from being read as part of the \\ before it.
        return "{}" + " & ".join(map(markup.latex, cells)) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}.", *(f"% {markup.one_line(note)}" for note in notes)]
    for table in tables:
        lines += [
            r"\begin{table}[ht]\centering\small",
            rf"\caption{{{markup.latex(f'{table.title}. {table.note}'.strip())}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}\toprule",
            row(table.header) + r" \midrule",
            *map(row, table.rows),
            r"\bottomrule\end{tabular}\end{table}",
            "",
        ]
    return "\n".join(lines)


def as_csv(data: dict[str, Any]) -> str:
    of_task, of_cell = (
        ("task", "metric", "type", "seen", "majority_score"),
        ("mean", "spread", "uncalibrated", *COSTS),
    )
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["model", "shots", *of_task, "method", "seeds", *of_cell])
    for group in data["groups"]:
        tasks = {task["task"]: task for task in group["tasks"]}
        for cell in group["cells"]:
            row = [group["model"], group["shots"], *(tasks[cell["task"]][key] for key in of_task)]
            row += [cell["method"], len(cell["seeds"]), *(cell[key] for key in of_cell)]
            rounded = (round(value, 3) if isinstance(value, float) else value for value in row)
            writer.writerow(markup.spreadsheet(markup.one_line(v) if v is not None else v) for v in rounded)
    return text.getvalue()
