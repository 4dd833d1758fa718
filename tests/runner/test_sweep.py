"""Sweeps, from flags and from a file."""

import json
from pathlib import Path

import tiny

import bbt_ipt
from bbt_ipt.models import loading
from bbt_ipt.runner import execution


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
    assert "Estimated time" in cli("sweep", "grid.toml", "--dry-run", fails="method classifies").stdout
    assert not Path("grid").exists()
    loads, load = [], loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda *a: loads.append(a) or load(*a))
    assert (
        "18 cells run, 0 skipped as finished, 2 failed" in cli("sweep", "grid.toml", fails="method classifies").stdout
    )
    assert "0 cells run, 18 skipped" in cli("sweep", "grid.toml", fails="method classifies").stdout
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
        short = {{ method = "cma", tune = "prompt", budget = 3, dim = 2 }}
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
        execution.execute,
    )
    with monkeypatch.context() as patch:
        patch.setattr(execution, "execute", lambda job, *rest: execute(job, *rest) if job.settings.seed else 1 / 0)
        assert "1 cells run" in cli(*command, fails="seed 0. ZeroDivisionError").stdout
    assert "1 cells run, 1 skipped as finished, 0 failed" in cli(*command).stdout


def test_a_sweep_takes_test_rows_and_a_cap_on_them(task, suite, model, cli):
    tiny.write_csv(Path("test.csv"), [row | {"text": f"a {row['text']}"} for row in tiny.reviews(30, ("yes", "no"))])
    flags = ["--test", "test.csv", "--methods", "zero-shot", "--seeds", 0, "--model", model]
    for out, cap, rows in (("all", [], 30), ("capped", ["--test-rows", 7], 7)):
        cli("sweep", task, *flags, *cap, "--out", out)
        assert bbt_ipt.load(f"{out}/reviews/zero-shot/seed-0").record["rows"]["test"] == rows
    cli("sweep", task, suite / "moods.csv", *flags, fails="--test goes with one task")
