"""The scripts that put reports together."""

from pathlib import Path

from click.testing import CliRunner
from helpers import fake_run

import bbt_ipt
from bbt_ipt.reports.comparison.statistics import analyse
from experiments.reports import over_seeds, training_losses


def test_evaluations_to_match_another_optimizers_loss():
    subspace = {"name": "learned", "checksum": "abcd", "dim": 2}
    curve = [[1, 0.9], [10, 0.5], [20, 0.3]]
    for task, loss in (("a", 0.5), ("b", 0.4), ("c", 0.1)):
        fake_run(task, "surrogate", 0, 50, subspace=subspace, train_loss=0.3, loss_curve=curve)
        fake_run(task, "cma", 0, 50, subspace=subspace, train_loss=loss)
    fake_run("d", "surrogate", 0, 50, subspace=subspace, train_loss=0.3, loss_curve=curve)
    lines = CliRunner().invoke(training_losses.main, ["runs", "--matches", "cma"]).stdout.splitlines()
    assert lines[2] == "| a | 0.300 | 0.500 | 10 |"
    assert [line.split()[-2] for line in lines[2:]] == ["10", "20", "never", "n/a", "20"]


def test_tables_of_single_seeds_pool_to_the_figures_of_all_runs():
    scores = {"zero-shot": (40, 20), "surrogate": (60, 35), "prompt-tuning": (80, 45)}
    for seed in range(3):
        for method, own in scores.items():
            for task, score in zip("ab", own, strict=True):
                shifted = score + seed * len(method)
                fake_run(task, method, seed, shifted, f"seed-{seed}/{task}-{method}", config={"shots": 16})
    together = bbt_ipt.compare("runs")
    Path("all.csv").write_text(together.csv())
    fake_run("a", "cma", 0, 50, "seed-0/a-cma", config={"shots": 16})
    tables = [Path(f"seed-{seed}.csv") for seed in range(3)]
    for table in tables:
        table.write_text(bbt_ipt.compare(f"runs/{table.stem}").csv())

    group, notes = over_seeds.pooled(tables)
    assert notes == ["cma lacks a task or a seed; left out."]
    for key in ("summary", "paired"):
        assert analyse(group)[key] == together.data["groups"][0][key]
    assert "| 69.0 ± 9.0 |" in CliRunner().invoke(over_seeds.main, list(map(str, tables))).stdout
    assert "all.csv is not a table of one seed" in CliRunner().invoke(over_seeds.main, ["all.csv"]).stderr
