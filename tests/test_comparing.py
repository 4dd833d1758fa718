"""sweep and compare."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import bbt_ipt
from bbt_ipt import running
from bbt_ipt.comparison.statistics import analyse
from bbt_ipt.memory import PeakMemory
from bbt_ipt.models import loading
from experiments import over_seeds, training_losses


def fake_run(task, method, seed, score, folder=None, **more):
    cost = dict.fromkeys(("evaluations", "forward_examples", "backward_examples", "seconds", "peak_memory_mb"), 1)
    record = {
        "format": 1,
        "task": task,
        "method": method,
        "seed": seed,
        "metric": "accuracy",
        "test_score": score,
        "cost": cost,
    }
    folder = Path("runs") / (folder or f"{task}-{method}-{seed}")
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(record | more))


def figures():
    return bbt_ipt.compare("runs").data["groups"][0]


def find(rows, **wanted):
    (row,) = [row for row in rows if wanted.items() <= row.items()]
    return row


def test_summary_figures():
    table = {
        "zero-shot": (40, 20, 0),
        "cma": (60, 30, 0),
        "prompt-tuning": (80, 60, 0.5),
        "fine-tuning": (100, 60, 10),
    }
    for method, scores in table.items():
        for task, score in zip("abc", scores, strict=True):
            for seed in (0, 1):
                fake_run(
                    task,
                    method,
                    seed,
                    score + (2 * seed - 1) * (task == "a"),
                    seen=task == "a",
                    reconstructed_score=70,
                    shots_seen_by_msf=0,
                )
    group = figures()
    cma = find(group["summary"], method="cma", slice="all")
    assert (cma["e_abs"], cma["e_rel"], cma["e_rel_left_out"]) == (30, 62.5, 1)
    assert cma["e_rel_fine_tuning"] == pytest.approx(110 / 3)
    assert cma["gain_recovered"] == pytest.approx(100 * 30 / 80.5)
    assert find(group["summary"], method="cma", slice="unseen")["e_abs"] == 15
    assert find(group["cells"], method="cma", task="a")["spread"] == pytest.approx(2**0.5)
    assert find(group["gap"], method="cma")["gap"] == 10


@pytest.mark.parametrize(
    ("shift", "verdict"), [(0, "no clear difference"), (20, "cma is better"), (-20, "adam is better")]
)
def test_paired_verdicts(shift, verdict):
    for number, task in enumerate("abcd"):
        for seed in range(3):
            fake_run(task, "adam", seed, 30 + 10 * number)
            fake_run(task, "cma", seed, 30 + 10 * number + shift + (-1) ** (number + seed) * 3)
    (pair,) = figures()["paired"]
    assert (pair["verdict"], pair["difference"], pair["pairs"]) == (verdict, pytest.approx(shift), 12)


def test_one_pair_of_runs_is_judged_by_its_test_rows():
    fake_run("a", "adam", 0, 50, test_resamples=[50] * 200)
    fake_run("a", "cma", 0, 52, test_resamples=np.linspace(44, 60, 200).tolist())
    (pair,) = figures()["paired"]
    assert pair["verdict"] == "no clear difference"
    assert pair["interval"] == pytest.approx([-5.6, 9.6], abs=0.3)


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        ({"model": {"name": "other", "fingerprint": "2"}}, "another model"),
        ({"config": {"shots": 8}}, "number of shots"),
        ({"rows": {"test_digest": "other"}}, "other test rows"),
        ({"subspace": {"name": "random", "checksum": "random", "dim": 5}}, "differ in subspace"),
        ({"config": {"budget": 9}}, "differ in budget"),
        ({"seed": 1}, "same task, method and seed"),
    ],
)
def test_runs_that_differ_are_named_and_never_averaged(odd, named):
    fake_run("a", "cma", 0, 10)
    fake_run("a", "cma", 1, 20)
    fake_run("a", "cma", odd.pop("seed", 2), 90, "z-odd", **odd)
    comparison = bbt_ipt.compare("runs")
    assert named in " ".join(comparison.notes)
    assert find(comparison.data["groups"][0]["cells"], method="cma")["mean"] == 15


def test_uneven_calibration_is_named():
    fake_run("a", "cma", 0, 10, config={"calibrate": True})
    fake_run("a", "adam", 0, 10, config={"calibrate": False})
    assert "are calibrated: not adam" in bbt_ipt.compare("runs").notes[0]


def test_missing_cells_and_damaged_runs_show(cli):
    for task, method, seed in [
        ("a", "cma", 0),
        ("a", "cma", 1),
        ("b", "cma", 0),
        ("a", "adam", 0),
        ("b", "adam", 0),
    ]:
        fake_run(task, method, seed, 50)
    Path("runs/b-adam-0/run.json").write_text("{")
    printed = cli("compare", "runs").stdout
    assert "seed 1 missing" in printed
    assert "b-adam-0/run.json is missing or damaged" in printed
    assert find(figures()["summary"], method="adam", slice="all")["e_abs"] is None
    Path("empty").mkdir()
    cli("compare", "empty", fails="no finished run")


def test_users_text_stays_text_in_every_format():
    name = "=<script>$x^$|_a_ 100% \\input"
    history = [
        {
            "dev_loss": 1,
            "dev_score": 1,
            "train_loss": 1,
            "spent": {"forward_examples": 1, "backward_examples": 0},
        }
    ]
    for method in ("cma", "adam"):
        fake_run(name, method, 0, 50, method, label=f"_{method}{name}", history=history)
    comparison = bbt_ipt.compare("runs")
    page = comparison.html()
    assert "<script" not in page
    assert page.count("<svg") == 3
    assert "=&lt;script&gt;$x^$|_a_ 100% \\input</text>" in page
    assert r"=&lt;script&gt;\$x^\$\|\_a\_ 100% \\input" in comparison.markdown()
    assert r"\$x\textasciicircum{}\$\textbar{}\_a\_ 100\% \textbackslash{}input" in comparison.latex()
    assert next(csv.DictReader(comparison.csv().splitlines()))["task"] == f"'{name}"


def test_evaluations_to_match_another_optimizers_loss():
    subspace = {"name": "learned", "checksum": "abcd", "dim": 2}
    curve = [[1, 0.9], [10, 0.5], [20, 0.3]]
    for task, loss in (("a", 0.5), ("b", 0.4), ("c", 0.1)):
        fake_run(task, "surrogate", 0, 50, subspace=subspace, train_loss=0.3, loss_curve=curve)
        fake_run(task, "cma", 0, 50, subspace=subspace, train_loss=loss)
    fake_run("d", "surrogate", 0, 50, subspace=subspace, train_loss=0.3, loss_curve=curve)
    lines = CliRunner().invoke(training_losses.main, ["runs", "--matches", "cma"]).stdout.splitlines()
    assert lines[2] == "| a | 0.500 | 0.300 | 10 |"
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


def test_a_sweep_from_a_file_through_to_compare(suite, subspace, model_folder, cli, monkeypatch):
    Path("grid.toml").write_text(f"""
        suite = "{suite}"
        tasks = ["moods", "questions"]
        seeds = [0, 1]
        subspace = "{subspace}"
        probe_model = "{model_folder("bert")}"
        shots = 2
        budget = 8
        steps = 2
        out = "grid"
        [methods]
        warm = {{ method = "prompt-tuning", init = "cma" }}
        cma = {{}}
        zero-shot = {{}}
        embedding-probe = {{}}
        prompt-tuning = {{}}
    """)
    assert "Estimated time" in cli("sweep", "grid.toml", "--dry-run", fails="probe classifies").stdout
    assert not Path("grid").exists()
    loads, load = [], loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda *a: loads.append(a) or load(*a))
    assert "18 cells run, 0 skipped as finished, 2 failed" in cli("sweep", "grid.toml", fails="probe classifies").stdout
    assert "0 cells run, 18 skipped" in cli("sweep", "grid.toml", fails="probe classifies").stdout
    assert len(loads) == 1
    records = [json.loads(path.read_text()) for path in Path("grid").rglob("run.json")]
    assert len({(r["task"], r["seed"], r["rows"]["shots_digest"]) for r in records}) == 4

    data = json.loads(cli("compare", "grid", "--json", "--html", "page.html", "--csv", "cells.csv").stdout)
    assert data["not_comparable"] == []
    assert data["groups"][0]["methods"] == ["zero-shot", "embedding-probe", "cma", "prompt-tuning", "warm"]
    assert set(data["groups"][0]["slices"]) == {"all", "seen", "classification", "other"}
    assert "Optimization gap" in Path("page.html").read_text()
    assert cli("compare", "grid", "--markdown", "-").stdout.startswith("### Test scores")


def test_methods_picked_on_the_command_line_keep_the_files_settings(task, model, cli):
    Path("grid.toml").write_text(f"""
        tasks = ["{task}"]
        model = "{model}"
        subspace = "random"
        shots = 2
        [methods]
        short = {{ method = "cma", budget = 3, dim = 2 }}
        warm = {{ method = "prompt-tuning", init = "short", steps = 1 }}
        fine-tuning = {{}}
    """)
    cli("sweep", "grid.toml", "--methods", "warm,zero-shot", "--seeds", "0")
    records = {path.parts[-3]: json.loads(path.read_text()) for path in Path("runs").rglob("run.json")}
    assert set(records) == {"short", "warm", "zero-shot"}
    assert (records["short"]["config"]["budget"], records["warm"]["config"]["steps"]) == (3, 1)


def test_a_sweep_goes_on_past_a_crash_and_repairs_it_later(task, model, cli, monkeypatch):
    command, execute = (
        ["sweep", task, "--methods", "calibrated", "--seeds", "0,1", "--model", model],
        running.execute,
    )
    with monkeypatch.context() as patch:
        patch.setattr(running, "execute", lambda job, *rest: execute(job, *rest) if job.settings.seed else 1 / 0)
        assert "1 cells run" in cli(*command, fails="seed 0. ZeroDivisionError").stdout
    assert "1 cells run, 1 skipped as finished, 0 failed" in cli(*command).stdout


def test_peak_memory_is_each_runs_own():
    with PeakMemory() as first:
        ballast = np.ones(400_000_000 // 8)
        peak = first.megabytes()
    del ballast
    with PeakMemory() as second:
        assert second.megabytes() < peak - 300
