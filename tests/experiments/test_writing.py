"""The experiments on generated text. A stand-in gives the scores, except where one run is made in full."""

import operator
from pathlib import Path

import numpy as np
import pytest
import tiny
from click.testing import CliRunner

import bbt_ipt
from bbt_ipt.store.subspaces import load_subspace
from experiments.paper.styles import __main__ as paper
from experiments.paper.styles.definitions import (
    ADAM,
    BUDGETS,
    CENTRE,
    CODE,
    EXPERIMENTS,
    LORA,
    MEASURED,
    SEARCH,
    SETS,
    Arm,
)
from experiments.paper.styles.spaces import Space, made
from experiments.paper.styles.study import Study
from experiments.writing import __main__ as writing
from experiments.writing import cases

MADE_BY_FUNCTIONS = sorted({case for name, own in SETS.items() if name != "real tasks" for case in own})


@pytest.fixture
def in_this_process(monkeypatch):
    """Another process would not see what a test has patched."""
    monkeypatch.setattr("experiments.writing.__main__.in_own_process", operator.call)


@pytest.mark.parametrize("case", MADE_BY_FUNCTIONS)
def test_a_cases_reference_passes_its_checks_and_a_plain_answer_does_not(case):
    plain, parts = "The tide rises twice a day, which the Moon causes by pulling on the sea.", cases.parts_of(case)
    assert all(part.check(cases.reference(case, plain, "Why are there tides?")) for part in parts)
    assert not all(part.check(plain) for part in parts)


def test_no_case_both_chooses_and_reports():
    unseen = [case for name in ("unseen combinations", "unseen behaviours") for case in SETS[name]]
    assert len(set(unseen)) >= 20
    assert all(map(cases.is_combination, SETS["unseen combinations"]))
    assert not {case for own in cases.CASES["choosing"].values() for case in own} & {*unseen, *SETS["real tasks"]}


def test_each_experiment_gives_every_claim_a_verdict_and_runs_no_cell_twice(monkeypatch):
    ran = []

    def run(study, cell):
        ran.append(cell)
        score = 0 if cell.method == CENTRE else 50 + len(cell.case) + cell.seed
        return {"score": score} | {f"score at {budget}": score for budget in BUDGETS["cma"]}

    monkeypatch.setattr(Study, "_timed", run)
    for _ in range(2):
        CliRunner().invoke(paper.main, [*EXPERIMENTS, "--cases", "2", "--results", "out"], catch_exceptions=False)
    assert len(ran) == len(Path("out/cells.jsonl").read_text().splitlines())
    for name, define in EXPERIMENTS.items():
        assert all(claim.text in Path(f"out/{name}.md").read_text() for claim in define()[1])
    assert "| holds |" in Path("out/controls.md").read_text()
    assert Path("out/gap.png").stat().st_size > 1000


def test_every_method_runs_a_real_cell(talker, styles, monkeypatch):
    monkeypatch.setattr("experiments.paper.styles.cells.ANSWER_TOKENS", 3)
    monkeypatch.setattr("experiments.paper.styles.study.LORAS_STEPS", 2)
    monkeypatch.setattr("experiments.paper.styles.cells.reference", lambda case, answer, asked: "red")
    monkeypatch.setattr("experiments.paper.styles.cells.parts_of", lambda case: [cases.Part("", "red".__eq__)])
    monkeypatch.setitem(SETS, "colours", ("red",))
    methods = (CENTRE, CODE, SEARCH, MEASURED, ADAM, LORA, "cma")
    study = Study(talker, styles, Path("work"), Path("cells.jsonl"))
    scores = {row["method"]: row["scores"]["red"] for row in study.rows([Arm("red", "colours", methods)])}
    assert min(scores[CODE], scores[SEARCH], scores[MEASURED], scores["cma"]) > scores[CENTRE] + 50
    assert scores[ADAM] > scores[CENTRE] + 25  # its few steps end near 50, on either side by processor


def test_a_cut_subspace_keeps_its_styles_and_spare_numbers_change_no_search(talker, styles):
    names = tuple(task.name for task in load_subspace(styles).tasks)
    cut, wide = (made(space, styles, None, Path()) for space in (Space("cut", 2, names[1:]), Space("wide", 7, names)))
    np.testing.assert_array_equal(load_subspace(cut).weights["gates"], load_subspace(styles).weights["gates"][1:])
    rows = [row | {"completion": "red"} for row in tiny.prompts()]
    plain, spare = (
        bbt_ipt.tune(rows, model=talker, subspace=own, measure=False, budget=40).record["z"] for own in (styles, wide)
    )
    assert any(plain)
    assert spare == [*plain, 0, 0, 0, 0]


def test_an_arm_is_run_once_and_put_in_its_table(in_this_process, talker, monkeypatch):
    monkeypatch.setattr("experiments.writing.running.gettempdir", Path.cwd)
    monkeypatch.setattr("experiments.writing.running._SHORT_TOKENS", 3)
    monkeypatch.setattr("experiments.writing.running.ANSWER_TOKENS", 3)
    flags = ["choosing", "reward", "--case", "example", "--budget", "40", "--model", talker, "--results", "a.jsonl"]
    for _ in range(2):
        CliRunner().invoke(writing.main, flags, catch_exceptions=False)
    assert len(Path("a.jsonl").read_text().splitlines()) == 1
    assert "| example | 0.0 |" in Path("a.md").read_text()
