"""Tables as Markdown, LaTeX and CSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from bbt_ipt.core import markup
from bbt_ipt.reports.comparison.reading import COSTS
from bbt_ipt.reports.comparison.tables import ReportTable

_LATEX_OPENING = r"""% It compiles alone. To \input it, use the package booktabs.
% With graphicx too, wide tables shrink to fit.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\bbtiptbegin{}\def\bbtiptend{}
\else
  \def\bbtiptbegin{\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}}
  \def\bbtiptend{\end{document}}
\fi
\bbtiptbegin
\def\bbtiptfit#1{\sbox0{#1}%
  \ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{#1}}\fi\fi\usebox0}
"""


def as_markdown(tables: Sequence[ReportTable], notes: Sequence[str]) -> str:
    blocks = []
    for table in tables:
        blocks += [f"### {markup.markdown(table.title)}", markup.markdown_table(table.header, table.rows)]
        blocks.append(markup.markdown(table.note))
    blocks.append("\n".join(f"- {markup.markdown(note)}" for note in notes))
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(tables: Sequence[ReportTable], notes: Sequence[str]) -> str:
    def row(cells: Sequence[str], bold: Collection[int] = ()) -> str:
        texts = (rf"\textbf{{{cell}}}" if n in bold else cell for n, cell in enumerate(map(markup.latex, cells)))
        # The braces keep a leading * from being read as part of the \\ before it.
        return "{}" + " & ".join(texts) + r" \\"

    lines = [_LATEX_OPENING, *(f"% {markup.latex(note)}" for note in notes)]
    labels = Counter[str]()
    for table in tables:
        labels[name := re.sub("[^a-z]+", "-", table.title.partition(":")[0].lower())] += 1
        lines += [
            r"\begin{table}[htp]\centering\small",
            rf"\caption{{{markup.latex(f'{table.title}. {table.note}'.strip())}}}",
            rf"\label{{tab:{name}{f'-{labels[name]}' if labels[name] > 1 else ''}}}",
            rf"\bbtiptfit{{\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}\toprule",
            row(table.header) + r" \midrule",
            *(row(texts_of_row, {c for r, c in table.best if r == n}) for n, texts_of_row in enumerate(table.rows)),
            r"\bottomrule\end{tabular}}\end{table}",
            "",
        ]
    return "\n".join([*lines, r"\bbtiptend", ""])


def as_csv(data: dict[str, Any]) -> str:
    of_task = ("task", "metric", "type", "seen", "majority_score")
    of_cell = ("mean", "spread", "uncalibrated", *COSTS)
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
