"""compare, on made-up records."""

import csv
from pathlib import Path

import numpy as np
import pytest
from helpers import fake_run

import bbt_ipt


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
