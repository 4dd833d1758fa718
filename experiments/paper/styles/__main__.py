"""Runs the paper's experiments in the subspace of styles. Each resumes, and writes its tables.

Start it once for each core, with OMP_NUM_THREADS=1. The processes share the work.
"""

from pathlib import Path
from statistics import fmean
from typing import Any

import click

import bbt_ipt
from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.settings import CHAT_MODEL
from bbt_ipt.reports import drawing
from bbt_ipt.store.subspaces import shipped_styles
from experiments.benchmarks.workload import processor
from experiments.paper import findings, neighbours, report
from experiments.paper.styles.definitions import ADAM, BUDGETS, CODE, EXPERIMENTS, LORA, SEARCH, SPACES
from experiments.paper.styles.study import Study

Rows = list[dict[str, Any]]
_LEGEND = {ADAM: "Adam, with gradients", SEARCH: "ist: a race of codes,\nthen the surrogate"}


def _scores_table(rows: Rows) -> str:
    """E_rel leaves out the cases on which LoRA scores under a point."""
    lines, loras = [], {row["arm"]: row["scores"] for row in rows if row["method"] == LORA}
    for row in rows:
        shares = [100 * row["scores"][case] / own for case, own in loras.get(row["arm"], {}).items() if own >= 1]
        spreads = row["spreads"].values()
        figures = [f"{fmean(row['scores'].values()):.1f}", f"{fmean(shares):.0f}%" if shares else ""]
        lines.append(
            [row["arm"], row["method"], len(row["scores"]), *figures, f"{fmean(spreads):.1f}" if spreads else ""]
        )
    return markdown_table(["arm", "method", "cases", "E_abs", "E_rel", "spread over seeds"], lines) + "\n"


def _draw_gap(rows: Rows, path: Path) -> None:
    (code,) = (fmean(row["scores"].values()) for row in rows if row["arm"] == CODE)
    with drawing.figure(7.5, 3.6) as figure:
        axes = figure.subplots()
        axes.axhline(code, color="grey", ls="--", label="MSF's own codes")
        for number, (method, budgets) in enumerate(BUDGETS.items()):
            scores = [fmean(row["scores"].values()) for row in rows if row["arm"].startswith(f"{method},")]
            axes.plot(budgets, scores, label=_LEGEND.get(method, f"{method} alone"), **drawing.style(number))
        axes.set(xscale="log", xlabel="passes over four training examples", ylabel="new prompts that pass, %")
        ticks = sorted({budget for budgets in BUDGETS.values() for budget in budgets})
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.set_ylim(-3, 103)
        axes.minorticks_off()
        figure.legend(loc="outside right upper")
        drawing.save(figure, path)


def _of_map(study: Study, plot: Path) -> list[str]:
    """In the shipped subspace every style has a number of its own, so only a smaller one has a shape."""
    tasks = bbt_ipt.inspect(study.subspace(SPACES[1]), plot=plot)["tasks"]
    alike = [
        {
            "sort": "kind of style",
            **neighbours.agreement(*([task[key] for task in tasks] for key in ("code", "category"))),
        }
    ]
    return [report.findings_table(findings.of("task-map", {"neighbours": alike})), report.neighbours_table(alike)]


def _of_arms(name: str, study: Study, plot: Path) -> list[str]:
    arms, claims = EXPERIMENTS[name]()
    rows = study.rows(arms)
    if name == "gap":
        _draw_gap(rows, plot)
    found = [own for claim in claims if (own := findings.tested(claim, rows))]
    return [*([report.findings_table(found)] if found else []), _scores_table(rows)]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*EXPERIMENTS, "map"]))
@click.option("--model", default=CHAT_MODEL, show_default=True)
@click.option("--subspace", help="The model's subspace of styles, if none is shipped.")
@click.option("--cases", type=int, help="Only the first so many of each set.")
@click.option("--work", type=Path, default="runs/paper/styles", show_default=True, help="For the further subspaces.")
@click.option("--results", type=Path, default=Path(__file__).parents[1] / "results" / "styles")
def main(names: list[str], model: str, subspace: str | None, cases: int | None, work: Path, results: Path) -> None:
    study = Study(model, subspace or shipped_styles(model).name, work, results / "cells.jsonl", cases)
    results.mkdir(parents=True, exist_ok=True)
    for name in names or (*EXPERIMENTS, "map"):
        plot = results / f"{name}.png"
        tables = _of_map(study, plot) if name == "map" else _of_arms(name, study, plot)
        files.write_text(plot.with_suffix(".md"), "\n".join([f"# {name}\n\n{model}, on {processor()}.\n", *tables]))
        click.echo(f"Wrote {plot.with_suffix('.md')}")


if __name__ == "__main__":
    main()
