"""Compares the settings of a search on tasks that the subspace never trained on. Defaults are chosen here."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.run_settings import SearchSettings
from bbt_ipt.core.settings import DEFAULT_SUBSPACE
from bbt_ipt.optimizers import surrogate
from bbt_ipt.optimizers.protocol import make_optimizer
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt.tuning.search import SearchRules
from experiments.choosing import search_variants, validation
from experiments.gym import GYM

_SURROGATE = {"method": "surrogate", "prior": 1.0, "step_size": 1.0, "start": "centre"}
_CMA = {"method": "cma", "prior": 1.0, "step_size": 1.0, "start": "centre"}
SETTINGS: dict[str, dict[str, Any]] = {
    "zero-shot": {"method": "zero-shot", "calibrate": False},
    "calibrated zero-shot": {"method": "zero-shot"},
    "defaults": {},
    "surrogate": _SURROGATE,
    "surrogate, prior 0.25": _SURROGATE | {"prior": 0.25},
    "surrogate, d/8 later probes": _SURROGATE | {"variant": partial(surrogate.Surrogate, later_probe_share=0.125)},
    "surrogate, no reuse": _SURROGATE | {"variant": search_variants.Forgetful},
    "surrogate, ensemble probes": _SURROGATE | {"variant": search_variants.Ensemble},
    "surrogate, from codes": _SURROGATE | {"start": "codes"},
    "surrogate, bias in the loss": _SURROGATE | {"centring": 0},
    "surrogate, no calibration": _SURROGATE | {"calibrate": False},
    "cma, step 1": _CMA,
    "cma, step 0.4": _CMA | {"step_size": 0.4},
    "cma, step 0.4, population 6": _CMA | {"step_size": 0.4, "population": 6},
    "cma, step 0.4, from codes": _CMA | {"step_size": 0.4, "start": "codes"},
}


def _judge(gym: Path, subspace: str, budget: int, compute: Compute, name: str, case: str) -> dict[str, float]:
    options = dict(SETTINGS[name])
    evaluator = validation.evaluator_for(case, gym, compute, options.pop("calibrate", True), options.pop("centring", 1))
    if options.get("method") == "zero-shot":
        return validation.without_search(evaluator)
    rules = SearchRules(options.pop("prior")) if "prior" in options else None
    optimizer = options.pop("variant", make_optimizer)
    settings = SearchSettings(budget=budget, **options)
    return validation.after_search(evaluator, load_subspace(subspace), settings, rules, optimizer)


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
