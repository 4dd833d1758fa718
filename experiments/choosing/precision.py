"""Chooses what `--dtype auto` does: the same searches in each precision, on held-out tasks and with real weights."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import click

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core import files
from bbt_ipt.core.run_settings import SearchSettings
from bbt_ipt.core.settings import DEFAULT_SUBSPACE
from bbt_ipt.store.subspaces import load_subspace
from experiments.choosing import validation
from experiments.gym import GYM

PRECISIONS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "searched in bfloat16": {"dtype": "auto"},
    "all in bfloat16": {"dtype": "bfloat16"},
    "all in int8": {"quantize": "int8"},
}
ARMS = {f"{name}, {optimizer}": (name, optimizer) for optimizer in ("surrogate", "cma") for name in PRECISIONS}
CHOSEN_ON = [
    name for name, (precision, optimizer) in ARMS.items() if optimizer == "surrogate" or "all" not in precision
]


@cache
def _compute(model: str, precision: str) -> Compute:
    return Compute(model, **PRECISIONS[precision])


@click.command(help=__doc__)
@click.option("--subspace", "subspace_name", default=DEFAULT_SUBSPACE)
@click.option("--budget", default=72, show_default=True)
@click.option("--results", type=Path, default=validation.RESULTS / "precision.json")
@validation.case_option
def main(subspace_name: str, budget: int, results: Path, cases: tuple[str, ...]) -> None:
    subspace = load_subspace(subspace_name)

    def judge(_: Compute, arm: str, case: str) -> dict[str, float]:
        precision, optimizer = ARMS[arm]
        compute = _compute(subspace.model.name, precision)
        evaluator = replace(validation.evaluator_for(case, GYM, compute), backend=LocalBackend(compute.local()))
        return validation.after_search(evaluator, subspace, SearchSettings(method=optimizer, budget=budget))

    table = validation.judge_all(judge, CHOSEN_ON, cases, Compute(), results)
    files.write_text(results.with_suffix(".md"), table + "\n")
    click.echo(table)


if __name__ == "__main__":
    main()
