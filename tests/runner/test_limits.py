"""A search that is stopped, limited by the clock, or given another budget; and what is shown while it runs."""

import json
import time
from pathlib import Path

import pytest

import bbt_ipt
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.progress import track
from bbt_ipt_cli import reporting


@pytest.fixture
def search(task, subspace):
    return lambda **more: (
        bbt_ipt.tune(task, subspace=subspace, optimizer="cma", readout=False, out="run", **more).record
    )


@pytest.fixture
def stopped(search):
    """The lowest loss of a search that was stopped after 40 of its 400 evaluations."""
    losses = []

    def stop(figures):
        losses.append(figures["train_loss"])
        if figures["evaluations"] >= 40:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(budget=400, callback=stop)
    return losses[-1]


def test_finishing_gives_the_best_result_so_far(search, stopped):
    record = search(finish=True)
    assert 40 <= record["cost"]["evaluations"] < 60
    assert record["train_loss"] <= stopped
    assert "its best so far" in " ".join(record["notes"])


@pytest.mark.parametrize("budget", [30, 500])
def test_a_stopped_search_takes_another_budget_and_keeps_its_work(search, stopped, budget, monkeypatch):
    asked, log_probs = [], LocalBackend.log_probs
    monkeypatch.setattr(LocalBackend, "log_probs", lambda *given: asked.append(len(given[1])) or log_probs(*given))
    assert budget - 10 < search(budget=budget, resume=True)["cost"]["evaluations"] <= budget
    assert sum(count for count in asked if count > 1) <= budget - 20


def test_a_finished_run_takes_a_larger_budget_and_its_result_is_kept(search):
    first = search(budget=10)
    assert search(budget=30, resume=True)["cost"]["evaluations"] > 20
    assert bbt_ipt.load("run/earlier-work/result-1").record["z"] == first["z"]
    assert len(bbt_ipt.compare("run").data["groups"][0]["methods"]) == 1


def test_minutes_end_a_search(search, subspace):
    record = search(budget=10**6, minutes=0.01)
    assert 1 < record["cost"]["evaluations"] < 10**5
    assert json.loads(Path("run/config.json").read_text())["subspace"] == subspace


def test_a_stage_that_never_reports_is_still_shown_with_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(reporting, "_SECONDS_BETWEEN_LINES", 0.05)
    with reporting.reporting(), track("All", seconds=600), track("Part", 4) as update:
        update(1, "")
        time.sleep(0.3)
    assert "All: 1 s so far, about 10 minutes left; Part: 1/4, 1 s left" in capsys.readouterr().err
