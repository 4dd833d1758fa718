"""Compares settings on seen tasks that the shipped subspace never trained on. Defaults are chosen here.

No test row is read: each task's pool is split, and the part set aside stands in for the test rows.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import click

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a script

from bbt_ipt import files, running, search
from bbt_ipt.compute import Compute
from bbt_ipt.jobs import Job
from bbt_ipt.markup import markdown_table
from bbt_ipt.settings import RunSettings
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.shots import draw_shots
from bbt_ipt.tasks.task import Task
from experiments.workload import GYM

# Task and shots: about 30 training rows each, which is what two cores can afford.
HELD_OUT = {"clinc-meta": 6, "hate_speech_offensive": 10, "ethos-national_origin": 16}
_VALIDATION_ROWS = 120
_BUDGET = 72
SETTINGS: dict[str, dict[str, Any]] = {
    "calibrated zero-shot": {"method": "calibrated"},
    **{f"surrogate, probes at {s}": {"method": "surrogate", "step_size": s} for s in (0.5, 1.0, 2.0)},
    **{f"cma, step {s}": {"method": "cma", "step_size": s} for s in (0.6, 1.0)},
    "surrogate, probes at 2.0, weak prior": {"method": "surrogate", "step_size": 2.0, "prior": 0.05},
}


def validation_task(folder: Path, shots: int) -> Task:
    task = load_task(folder)
    train, dev = draw_shots(task, shots, seed=0)
    rest = tuple(sorted((row for row in task.pool if row not in train + dev), key=files.digest))
    return replace(task, pool=train, dev=dev, test=rest[:_VALIDATION_ROWS])


def _run(task: Task, shots: int, compute: Compute, prior: float = 0.25, **options: Any) -> dict[str, Any]:
    job = Job.plan(task, RunSettings(shots=shots, budget=_BUDGET, **options), compute)
    with mock.patch.object(search, "PRIOR_STRENGTH", prior):
        return running.execute(job, compute).record


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SETTINGS)))
@click.option("--gym", type=click.Path(path_type=Path), default=GYM)
@click.option("--results", type=click.Path(path_type=Path), default=Path(__file__).parent / "results" / "defaults.json")
def main(names: tuple[str, ...], gym: Path, results: Path) -> None:
    done = json.loads(results.read_text()) if results.is_file() else {}
    compute = Compute()
    for name in names or SETTINGS:
        for task, shots in HELD_OUT.items():
            if task not in done.setdefault(name, {}):
                record = _run(validation_task(gym / "tasks" / task, shots), shots, compute, **SETTINGS[name])
                done[name][task] = {
                    "train_loss": record["train_loss"],
                    "dev_loss": min(check["dev_loss"] for check in record["history"]),
                    "start": record["start_score"],
                    "calibrated": record["test_score"],
                    "uncalibrated": record["uncalibrated"]["test_score"],
                }
                files.write_json(results, done)
    keys = ("train_loss", "dev_loss", "start", "calibrated", "uncalibrated")
    rows = [[name, *(f"{fmean(r[key] for r in own.values()):.3g}" for key in keys)] for name, own in done.items()]
    click.echo(markdown_table(["setting", *keys], rows))


if __name__ == "__main__":
    main()
