"""Adds finished runs to a small file of figures, and writes the tables of the unseen tasks from that file."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import numpy as np

from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.reports.comparison.reading import ComparedRun, find_runs
from experiments.benchmarks.workload import processor
from experiments.intervals import reach_of

RESULTS = Path(__file__).parent / "results"
WITHOUT_SIBLING = ("emotion", "glue-qnli", "wiki_qa")
_COSTS = {"seconds": "Seconds, seed 0", "search_seconds": "Of those, before testing", "peak_memory_mb": "Resident MB"}
Runs = dict[tuple[str, str, int], dict[str, Any]]
"""By task, method and seed."""
Column = tuple[str, str]
"""A method, and one of its figures."""

COLUMNS: dict[str, dict[str, Column]] = {
    "With a head": {
        "calibrated zero-shot": ("adapter-surrogate", "untuned"),
        "readout alone": ("adapter-surrogate", "untuned_readout"),
        "adapter and readout": ("adapter-surrogate", "score"),
        "random adapter and readout": ("random-adapter-surrogate", "score"),
        "SetFit": ("setfit", "score"),
    },
    "Without the readout": {
        "untuned": ("adapter-surrogate", "untuned"),
        "adapter, surrogate": ("adapter-surrogate", "tuned"),
        "random adapter, surrogate": ("random-adapter-surrogate", "tuned"),
    },
}


def figures_of(run: ComparedRun) -> dict[str, Any]:
    rungs = {name: run.rung(name) for name in ("untuned", "tuned", "untuned_readout")}
    own = {"score": run.score, **rungs, "train_loss": run.train_loss, "calibration_error": run.calibration_error}
    return {
        **{"task": run.task, "method": run.label or run.method, "seed": run.seed, "kind": run.framing.kind},
        "processor": processor(),
        **{name: round(value, 4) for name, value in own.items() if value is not None},
        **run.cost.model_dump(),
        "search_seconds": json.loads((run.folder / "run.json").read_text())["cost"].get("search_seconds"),
        "kept_start": run.kept_start,
    }


def _values(runs: Runs, column: Column, tasks: Sequence[str], seeds: Sequence[int]) -> np.ndarray | None:
    """[tasks, seeds], if none is missing."""
    own = [[runs.get((task, column[0], seed), {}).get(column[1]) for seed in seeds] for task in tasks]
    return None if any(None in row for row in own) else np.array(own)


def _scores(runs: Runs, columns: dict[str, Column], tasks: Sequence[str], seeds: Sequence[int]) -> str:
    known = {name: own for name, column in columns.items() if (own := _values(runs, column, tasks, seeds)) is not None}
    rows = [[task, *(f"{own[n].mean():.1f}" for own in known.values())] for n, task in enumerate(tasks)]
    rows.append(["Mean", *(f"{own.mean():.1f}" for own in known.values())])
    if len(seeds) > 1:
        reaches = (reach_of(own.mean(0).tolist()) for own in known.values())
        rows.append(["Its 95% interval over the seeds", *(f"± {reach:.1f}" for reach in reaches)])
    alone = [n for n, task in enumerate(tasks) if task in WITHOUT_SIBLING]
    if alone:
        rows.append(["Mean without a sibling", *(f"{own[alone].mean():.1f}" for own in known.values())])
    return markdown_table(["Task", *known], rows)


def _difference(runs: Runs, ours: Column, theirs: Column, tasks: Sequence[str]) -> list[str]:
    """On the seeds that both have. The interval is over the tasks, so it speaks of new tasks like these."""
    seeds = [s for s in range(3) if all(_values(runs, own, tasks, [s]) is not None for own in (ours, theirs))]
    if not seeds:
        return []
    gaps = np.subtract(*(np.asarray(_values(runs, own, tasks, seeds)) for own in (ours, theirs))).mean(1)
    gap = gaps.mean()
    reach = reach_of(gaps.tolist())
    interval = "" if reach is None else f"{gap - reach:+.1f} to {gap + reach:+.1f}"
    return [str(len(seeds)), f"{gap:+.1f}", interval, f"{gaps.min():+.1f}"]


def _differences(runs: Runs, tasks: Sequence[str]) -> str:
    named = COLUMNS["With a head"] | COLUMNS["Without the readout"]
    pairs = [
        *(("adapter and readout", theirs) for theirs in ("calibrated zero-shot", "readout alone", "SetFit")),
        ("readout alone", "SetFit"),
        *(("adapter, surrogate", theirs) for theirs in ("untuned", "random adapter, surrogate")),
    ]
    rows = [[a, b, *own] for a, b in pairs if (own := _difference(runs, named[a], named[b], tasks))]
    return markdown_table(["Method", "Against", "Seeds", "Difference", "95% interval", "On the worst task"], rows)


def _methods(runs: Runs) -> str:
    rows = []
    for method in sorted({method for _, method, _ in runs}):
        own = [run for run in runs.values() if run["method"] == method and run["kind"] == "classification"]
        errors = [run["calibration_error"] for run in own if "calibration_error" in run]
        # Later seeds find an adapter's rows read already, which flatters their time.
        costs = ([run.get(name) for run in own if run["seed"] == 0] for name in _COSTS)
        means = ["" if None in each else f"{np.mean(np.array(each)):,.0f}" for each in costs]
        kept = sum(bool(run["kept_start"]) for run in own)
        rows.append([method, f"{kept} of {len(own)}", f"{fmean(errors):.3f}" if errors else "", *means])
    titles = ["Method", "Kept its start", "Expected calibration error", *_COSTS.values()]
    return markdown_table(titles, rows)


def tables(runs: Runs) -> str:
    tasks = sorted({task for task, *_ in runs})
    parts = {
        f"{title}, {name}": _scores(runs, columns, tasks, seeds)
        for title, columns in COLUMNS.items()
        for name, seeds in (("three seeds", [0, 1, 2]), ("seed 0", [0]))
        if any(seed == seeds[-1] for *_, seed in runs)
    }
    parts["Paired differences"] = _differences(runs, tasks)
    parts["Each method on the classification tasks"] = _methods(runs)
    machine = next(iter(runs.values()))["processor"]
    return (
        f"# The unseen tasks\n\ngoogle/flan-t5-small, 16 shots, at most 250 test rows, on one core of: {machine}.\n\n"
        + "\n\n".join(f"## {title}\n\n{table}" for title, table in parts.items())
        + "\n"
    )


@click.command(help=__doc__)
@click.argument("folders", nargs=-1)
@click.option("--results", type=Path, default=RESULTS / "unseen.jsonl")
def main(folders: tuple[str, ...], results: Path) -> None:
    known = list(map(json.loads, results.read_text().splitlines())) if results.is_file() else []
    new = list(map(figures_of, find_runs(folders)[0])) if folders else []
    if len({own["processor"] for own in known + new}) > 1:
        raise click.ClickException(f"{results} was measured on another processor. Delete it, or name new --results.")
    runs = {(own["task"], own["method"], own["seed"]): own for own in known + new}
    files.write_text(results, "".join(json.dumps(runs[key], separators=(",", ":")) + "\n" for key in sorted(runs)))
    files.write_text(results.with_suffix(".md"), tables(runs))
    click.echo(tables(runs))


if __name__ == "__main__":
    main()
