"""The experiments on generated text, at their smallest."""

import re
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from bbt_ipt.core import files
from bbt_ipt.msf.styles import NEVER_TOGETHER
from bbt_ipt.tasks.ordinary import ordinary_rows
from experiments.jobs import baking, example_tasks, examples, gap, gap_report, known_facts, records, style_checks


@pytest.fixture(autouse=True)
def without_processes(monkeypatch):
    monkeypatch.setattr(records, "in_own_process", lambda run: run())


@pytest.fixture
def capitals(monkeypatch, tmp_path):
    path = tmp_path / "capitals.json"
    path.write_text('[{"input": "Freedonia", "output": "Fredville"}]')
    monkeypatch.setattr(known_facts, "_CAPITALS", path)
    known_facts._facts.cache_clear()
    return path


@pytest.mark.parametrize("case", [*gap.FOR_CHOOSING, *gap.FOR_REPORTING])
def test_a_case_is_new_to_msf_and_its_check_tells_its_style_from_a_plain_answer(case):
    plain = "The tide rises twice a day, which the Moon causes by pulling on the sea."
    assert case in style_checks.NEVER_SEEN or frozenset(case.split(" + ")) in NEVER_TOGETHER
    assert style_checks.is_in(case, style_checks.rewritten(case, plain, "Why are there tides?"))
    assert not style_checks.is_in(case, plain)


def test_a_record_is_measured_once_and_keeps_its_seconds_only_if_it_was_timed():
    scores = iter((1.0, 2.0))
    for timed in (False, False, True, True):
        records.keep(Path("a.jsonl"), {"arm": "a"}, lambda: {"score": next(scores), "seconds": 3}, timed)
        assert ("seconds" in records.read(Path("a.jsonl"))[0]) == timed
    assert [run["score"] for run in records.read(Path("a.jsonl"))] == [2]


def test_a_right_answer_holds_the_whole_name_or_number(capitals):
    assert known_facts.is_right("How many hours are in a day?", "There are 24.")
    assert not known_facts.is_right("How many hours are in a day?", "There are 240.")
    wrong = ["It costs 450 euros."] * len(baking.questions_of("bike-shop"))
    assert baking.share_right("bike-shop", wrong) == 0
    assert example_tasks.is_right("orders", '{"b": 1, "a": 2}', '{"a": 2, "b": 1}')
    assert not example_tasks.is_right("orders", '{"a": 2}', '{"a": 2, "b": 1}')


def test_facts_are_not_measured_on_fewer_questions_when_their_source_is_missing(capitals):
    assert known_facts.is_right("What is the capital of Freedonia?", "It is Fredville.")
    capitals.unlink()
    known_facts._facts.cache_clear()
    with pytest.raises(FileNotFoundError, match="capitals"):
        known_facts.known_to("any model")


def test_no_fact_is_about_a_subject_that_msf_or_a_search_sees(capitals):
    requests = tomllib.loads((files.DATA / "requests.toml").read_text())
    subjects = [subject for group in requests["facts"] + requests["groups"] for subject in group["subjects"]]
    watched = [row.text for use in ("watched", "taught") for row in ordinary_rows(use)]
    seen = [re.sub("^(the|an?) ", "", text.lower()) for text in (*subjects, *requests["whole"], *watched)]
    pattern = re.compile(rf"\b({'|'.join(map(re.escape, seen))})(?!\w)")
    assert [question for question in known_facts._facts() if pattern.search(question.lower())] == []


def test_both_arms_of_examples_learn_a_fixed_answer(talker, monkeypatch):
    pairs = [(f"the film was {word}", "red") for word in ("good", "bad", "very good", "very bad", "blue", "green")]
    monkeypatch.setattr(examples, "split", lambda *_: example_tasks.Split(pairs[:4], pairs[4:], 3))
    monkeypatch.setitem(examples.LORAS, "LoRA", {"epochs": 40, "rate": 0.02})
    CliRunner().invoke(
        examples.main, ["--task", "synonym", "--model", talker, "--results", "a.jsonl"], catch_exceptions=False
    )
    assert "| synonym | 64 | 100 | 100 |" in Path("a.md").read_text()


def test_the_gap_is_measured_and_drawn(talker, styles, monkeypatch):
    monkeypatch.setattr(gap, "_ANSWER_TOKENS", 3)
    monkeypatch.setattr(gap, "HARMED", 2)  # one word in place of the answer is always harm
    monkeypatch.setattr(gap, "rewritten", lambda *_: "red")
    monkeypatch.setitem(style_checks.CHECKS, "red", "red".__eq__)
    arms = (gap_report.CODES, gap_report.START, gap_report.CMA)
    flags = ["--case", "red", "--model", talker, "--subspace", styles, "--results", "a.jsonl", "--timed"]
    CliRunner().invoke(gap.main, [*flags, *(f"--arm={arm}" for arm in arms)], catch_exceptions=False)
    assert min(run["score"] for run in records.read(Path("a.jsonl"))) > 25  # the untuned model never says it
    assert Path("a.png").stat().st_size > 1000
