"""Compares the settings of a search on tasks that the subspace never trained on. Defaults are chosen here."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.run_settings import SearchSettings
from bbt_ipt.core.settings import DEFAULT_SUBSPACE
from bbt_ipt.store.subspaces import load_subspace
from experiments.choosing import validation
from experiments.gym import GYM

SETTINGS: dict[str, dict[str, Any]] = {
    "zero-shot": {"method": "zero-shot", "calibrate": False},
    "calibrated zero-shot": {"method": "zero-shot"},
    "defaults": {},
    "surrogate, from codes": {"start": "codes"},
    "surrogate, no calibration": {"calibrate": False},
    "cma": {"method": "cma"},
    "cma, step 1": {"method": "cma", "step_size": 1.0},
    "cma, from codes": {"method": "cma", "start": "codes"},
}


def _judge(gym: Path, subspace: str, budget: int, compute: Compute, name: str, case: str) -> dict[str, float]:
    options = dict(SETTINGS[name])
    evaluator = validation.evaluator_for(case, gym, compute, options.pop("calibrate", True))
    if options.get("method") == "zero-shot":
        return validation.without_search(evaluator)
    settings = SearchSettings(budget=budget, **options)
    return validation.after_search(evaluator, load_subspace(subspace), settings)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SETTINGS)))
@validation.case_option
@click.option("--subspace", default=DEFAULT_SUBSPACE)
@click.option("--budget", default=72, show_default=True)
@click.option("--gym", type=click.Path(path_type=Path), default=GYM)
@click.option("--results", type=click.Path(path_type=Path), default=validation.RESULTS / "defaults.json")
@click.option("--workers", type=int)
def main(
    names: tuple[str, ...],
    cases: tuple[str, ...],
    subspace: str,
    budget: int,
    gym: Path,
    results: Path,
    workers: int | None,
) -> None:
    with Compute(load_subspace(subspace).model.name, workers=workers) as compute:
        click.echo(
            validation.judge_all(partial(_judge, gym, subspace, budget), names or SETTINGS, cases, compute, results)
        )


if __name__ == "__main__":
    main()
