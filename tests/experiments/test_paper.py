"""The paper's experiments, at their smallest."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from click.testing import CliRunner

from bbt_ipt.store.runs import read_run
from experiments.paper import __main__ as paper
from experiments.paper import figures, findings, neighbours
from experiments.paper.definitions import EXPERIMENTS


@pytest.fixture
def small_gym(suite):
    shutil.copytree(suite, "tasks")
    tiny.write_csv(Path("tasks/new.csv"), tiny.reviews(30, ("yes", "no")))
    Path("splits").mkdir()
    splits = {
        "random": (["moods", "questions", "colours"], ["new"]),
        "cls": (["moods", "colours"], ["new"]),
        "noncls": (["questions", "rewrites"], ["new"]),
    }
    for name, (seen, unseen) in splits.items():
        Path(f"splits/{name}.json").write_text(json.dumps({"train": seen, "test": unseen}))


def test_the_experiments_in_adapter_subspaces_name_their_scale_and_give_verdicts(small_gym, model):
    flags = ["--size", "smoke-adapters", "--suite", "tasks", "--model", model, "--results", "out"]
    names = ["limits", "shots", "stability"]
    assert CliRunner().invoke(paper.main, [*flags, *names], catch_exceptions=False).exit_code == 0
    for name in names:
        data = json.loads(Path(f"out/smoke-adapters/{name}.json").read_text())
        assert (data["scale"]["model"], data["scale"]["tuned"]) == (model, "adapters")
        assert {own["verdict"] for own in data["findings"]} <= {"too small to tell", "under 2 points, if at all"}
        assert len(data["findings"]) > 1
        assert data["scale"]["evaluations"] == "10, and 8 for adam"
    (run,) = Path("runs").glob("paper/smoke-adapters/runs/*/k1-drawn/new/adam@random-d2/seed-1")
    assert 0 < read_run(run).record.cost.evaluations <= 8


@pytest.mark.parametrize(
    ("gaps", "verdict"),
    [
        ((4, 5, 6), "holds"),
        ((-4, -5, -6), "the opposite holds"),
        ((-0.1, 0, 0.1), "under 2"),
        ((-9, 0, 9), "too small"),
    ],
)
def test_a_finding_has_an_interval_over_tasks(gaps, verdict):
    scores = {"learned": dict(zip("abc", gaps, strict=True)), "random": dict.fromkeys("abc", 0)}
    rows = [{"arm": arm, "method": "adam", "scores": own} for arm, own in scores.items()]
    (found,) = findings.of("random-control", {"scores": rows})
    assert found["verdict"].startswith(verdict)
    assert found["interval"][1] - found["effect"] == pytest.approx(4.303 * abs(gaps[0] - gaps[1]) / 3**0.5, rel=1e-3)


def test_every_experiment_of_the_paper_at_smoke_size(small_gym, model):
    flags = ["--size", "smoke", "--suite", "tasks", "--model", model, "--results", "out"]
    result = CliRunner().invoke(paper.main, flags, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    for name in EXPERIMENTS:
        rows = json.loads(Path(f"out/smoke/{name}.json").read_text())["scores"]
        assert {"zero-shot", "adam", "cma", "surrogate"} <= {row["method"] for row in rows}
        assert all(0 <= row["e_abs"] <= 100 for row in rows)
        assert Path(f"out/smoke/{name}.png").stat().st_size > 1000
    assert Path("out/smoke/limits.md").read_text().count("| reconstructed |") == 4
    assert "tasks in MSF: 2;" in Path("out/smoke/task-type.md").read_text()  # its splits have fewer than the size's 3
    assert "| seen or unseen | 4 |" in Path("out/smoke/task-map.md").read_text()
    assert len(list(Path("runs").glob("paper/smoke/runs/*/k1-drawn/new/zero-shot/seed-0"))) == 1
    for rows, shared in (("msf", 2), ("drawn", 0)):
        (run,) = Path("runs").glob(f"paper/smoke/runs/*/k1-{rows}/moods/cma@random3-k1-d2/seed-0/run.json")
        assert json.loads(run.read_text())["shots_seen_by_msf"] == shared
    fixed = Path("runs").glob("paper/smoke/runs/*/k1-fixed/new/zero-shot/*/run.json")
    first, second = (json.loads(run.read_text())["train_loss"] for run in fixed)
    assert first == pytest.approx(second, abs=1e-5)
    finished = {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*.safetensors")}
    CliRunner().invoke(paper.main, [*flags, "stability"], catch_exceptions=False)
    assert {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*.safetensors")} == finished


def test_a_gain_has_the_standard_error_of_its_paired_differences():
    got = figures.over_tasks({"a": 90, "b": 14}, {"b": 10, "a": 80})
    assert got == pytest.approx({"e_abs": 52, "gain": 7, "gain_error": 3})
    assert figures.over_tasks({"a": 90}, {"a": 80})["gain_error"] is None


def test_neighbours_are_counted_against_chance():
    codes = [[0], [1], [10], [11]]
    assert neighbours.agreement(codes, list("aabb")) == {"tasks": 4, "alike": 4, "by_chance": 4 / 3}
    assert neighbours.agreement(codes, list("abab"))["alike"] == 0
