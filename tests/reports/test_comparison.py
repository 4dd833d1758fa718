"""compare, on made-up records."""

import csv
import re
import shutil
import subprocess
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


def test_a_column_without_a_figure_is_left_out():
    fake_run("a", "cma", 0, 60)
    assert "E_rel |" not in bbt_ipt.compare("runs").markdown().replace("\\", "")
    fake_run("a", "prompt-tuning", 0, 80)
    assert "E_rel |" in bbt_ipt.compare("runs").markdown().replace("\\", "")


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


@pytest.mark.parametrize("for_generation", [{"start": "centre", "measure": False}, {"start": "codes", "measure": True}])
def test_one_command_on_every_kind_of_task_is_one_method(for_generation):
    for kind, score in (("classification", 10), ("choice", 20)):
        fake_run(kind, "cma", 0, score, framing={"kind": kind}, config={"start": "centre", "measure": False})
    fake_run("writing", "cma", 0, 60, framing={"kind": "generation"}, config=for_generation)
    assert figures()["methods"] == ["cma"]
    assert find(figures()["summary"], method="cma", slice="all")["e_abs"] == 30


def test_a_run_is_named_for_the_default_that_it_left():
    for seed, changed in enumerate(({}, {"measure": False}, {"start": "centre"})):
        config = {"start": "codes", "measure": True} | changed
        fake_run("writing", "cma", seed, 60, framing={"kind": "generation"}, config=config)
    assert figures()["methods"] == ["cma", "cma (not measured)", "cma (start centre)"]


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


def checks(*dev_losses):
    spent = {"forward_examples": 1, "backward_examples": 0}
    return [{"dev_loss": loss, "dev_score": 1, "train_loss": 1, "spent": spent} for loss in dev_losses]


def test_a_search_that_kept_its_start_recovers_no_gain_and_is_not_called_better():
    for number, task in enumerate("abcd"):
        fake_run(task, "zero-shot", 0, 20 + number, majority_score=30)
        fake_run(task, "prompt-tuning", 0, 60 + number, majority_score=30, history=checks(2, 1))
        fake_run(task, "surrogate", 0, 60 + number, majority_score=30, history=checks(1, 2))
    comparison = bbt_ipt.compare("runs")
    assert find(figures()["summary"], method="surrogate", slice="all")["gain_recovered"] is None
    assert find(figures()["summary"], method="prompt-tuning", slice="all")["gain_recovered"] == 100
    assert "kept its start;" in find(figures()["paired"], gradient_free="surrogate", against="zero-shot")["verdict"]
    assert [note.partition(",")[0] for note in comparison.notes] == [
        "zero-shot scores below the majority answer on 'a'",
        "surrogate kept its start in 4 of 4 runs",
    ]
    assert "| 20.0 (below majority) | 60.0 (kept its start) | 60.0 |" in comparison.markdown()


def test_any_two_methods_can_be_paired_across_subspaces_too(cli):
    for dim, score in ((5, 50), (9, 70)):
        for task in "ab":
            subspace = {"name": "random", "checksum": "random", "dim": dim}
            fake_run(task, "adam", 0, score, f"{task}{dim}", subspace=subspace)
    for method in ("zero-shot", "calibrated", "lora", "setfit"):
        fake_run("a", method, 0, 10)
    assert len(figures()["paired"]) == 15
    shown = cli("compare", "runs", "--pair", "adam (random d=9)", "adam (random d=5)", "--markdown", "-").stdout
    assert "| adam (random d=9) | adam (random d=5) | tuned | 2 | +20.0 |" in shown
    assert shown.count("| tuned | 1 |") == 0
    cli("compare", "runs", "--pair", "adam", "lora", fails="'adam (random d=5)'")


def test_the_page_opens_with_its_verdict_and_chart_and_charts_are_saved(cli):
    for method, score in (("cma", 60), ("adam", 50)):
        fake_run("../a", method, 0, score, method, history=checks(2, 1))
    cli("compare", "runs", "--html", "page.html", "--charts", "charts")
    page = Path("page.html").read_text()
    assert page.index("cma has the highest mean test score, 60.0") < page.index("<svg") < page.index("<table")
    assert Path("charts/score-against-cost.pdf").read_bytes().startswith(b"%PDF")
    assert sorted(path.stem for path in Path("charts").glob("*.png")) == [
        "differences-1-cma",
        "progress-1-a",
        "score-against-cost",
    ]


@pytest.mark.parametrize("alone", [True, False])
def test_the_latex_has_labels_and_the_best_in_bold_and_compiles(alone):
    for method, score in (("cma", 60), ("adam", 50)):
        fake_run("好 é 100% [a]_#{", method, 0, score, method)
    Path("tables.tex").write_text(text := bbt_ipt.compare("runs").latex())
    assert r"\textbf{60.0} & 50.0" in text
    assert len(set(re.findall(r"\\label\{(.*)\}", text))) == text.count(r"\begin{table}")
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\ref{tab:cost}\end{document}"
    Path("paper.tex").write_text(paper)
    subprocess.run(["pdflatex", "-halt-on-error", "tables" if alone else "paper"], check=True, capture_output=True)
