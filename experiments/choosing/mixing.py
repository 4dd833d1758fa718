"""Chooses how much evidence the dev rows must give before a search is mixed into the readout.

The searches are in a random subspace, which has seen none of these tasks. Spare rows of the pool judge them.
"""

from dataclasses import replace
from functools import partial
from statistics import fmean

import click
import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.run_settings import SearchSettings
from bbt_ipt.heads.readout import Readout
from bbt_ipt.measures import metrics
from bbt_ipt.runner import ladder, prepare
from bbt_ipt.runner.planning import make_plan
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.shots import draw_shots
from bbt_ipt.tasks.task import FramedRows
from experiments.benchmarks.workload import processor
from experiments.choosing.features import remembered
from experiments.choosing.validation import HELD_OUT_CLASSIFICATION, RESULTS
from experiments.gym import GYM

TASKS = (*HELD_OUT_CLASSIFICATION, "emo", "glue-qqp", "tweet_eval-irony", "tweet_eval-stance_hillary")
EVIDENCE = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0)
_SPARE_ROWS = 128


def logits_of(name: str, seed: int, compute: Compute) -> files.Arrays:
    """The readout's and the search's, on the dev rows and on spare ones."""
    task = load_task(GYM / "tasks" / name)
    job = make_plan(task, SearchSettings(subspace="random", seed=seed, max_tokens=64), compute.placement)
    shots = prepare.draw(job)
    read = prepare.prepare(job, shots, compute, None)
    predictors = ladder.read_out(job, read, job.row.method().fit(read.trial), compute).predictors
    rest = replace(task, pool=tuple(row for row in task.pool if row not in shots.train + shots.dev))
    dev, spare = (
        FramedRows(read.dev.framing, rows)
        for rows in (shots.dev, draw_shots(rest, _SPARE_ROWS // len(task.labels), 0).train)
    )
    assert read.head
    return {
        "dev readout": np.array([read.head.left_out[row] for row in dev.rows]),
        "dev search": predictors["tuned"](dev).logits,
        "dev targets": dev.targets,
        "readout": predictors["untuned_readout"](spare).logits,
        "search": predictors["tuned"](spare).logits,
        "targets": spare.targets,
    }


def gain(logits: files.Arrays, evidence: float) -> tuple[float, bool]:
    """In macro-F1 over the readout alone, and whether the search was mixed in."""
    head = Readout(np.zeros(0), 0.0, {}, {}, {})
    head = head.joined(logits["dev readout"], logits["dev search"], logits["dev targets"], evidence)
    accepted = [[str(target)] for target in logits["targets"]]
    mixed, alone = (
        metrics.measure("macro_f1", list(map(str, both.argmax(1))), accepted)
        for both in (head.mix(logits["readout"], logits["search"]), logits["readout"])
    )
    return mixed - alone, bool(head.tuned_weight)


@click.command(help=__doc__)
@click.option("--seeds", default=3, show_default=True)
def main(seeds: int) -> None:
    compute = Compute()
    rows = []
    runs = [
        remembered(["mixing", name, seed], partial(logits_of, name, seed, compute))
        for name in TASKS
        for seed in range(seeds)
    ]
    for evidence in EVIDENCE:
        gains, mixed = zip(*(gain(run, evidence) for run in runs), strict=True)
        by_task = np.reshape(gains, (len(TASKS), seeds)).mean(1)
        figures = fmean(gains), by_task.min(), min(gains), max(gains)
        rows.append([evidence, f"{sum(mixed)} of {len(runs)}", *(f"{figure:+.2f}" for figure in figures)])
    header = ["Standard errors asked for", "Runs that mix", "Mean gain", "Worst task", "Worst run", "Best run"]
    text = f"{markdown_table(header, rows)}\n\n{processor()}\n"
    files.write_text(RESULTS / "mixing.md", text)
    click.echo(text)


if __name__ == "__main__":
    main()
