"""Many rows and many labels: what is used, what it costs, and what is said before it starts."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny

import bbt_ipt
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.templates import UNLISTED_INSTRUCTION
from bbt_ipt.runner import estimate
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.shots import draw_shots, row_id
from bbt_ipt.tuning.methods import baseline_names, optimizer_names


@pytest.mark.parametrize("count", [6, 60, 400])
def test_all_shots_use_every_row_once(count):
    task = load_task(tiny.reviews(count))
    train, dev, _ = draw_shots(task, "all", 0)
    assert sorted(train + dev) == sorted(task.pool)
    assert len(dev) == {6: 0, 60: 8, 400: 32}[count]


@pytest.fixture
def asked(monkeypatch):
    """(candidates, rows, answers) of every question to the model."""
    calls, score = [], LocalBackend.log_probs
    monkeypatch.setattr(
        LocalBackend, "log_probs", lambda s, c, i: calls.append((len(c), len(i), i.width)) or score(s, c, i)
    )
    return calls


def test_a_search_judges_no_more_rows_when_there_are_more(adapters, asked):
    record = bbt_ipt.tune(tiny.reviews(700), subspace=adapters, shots="all", budget=24, readout=False).record
    assert record["rows"]["train"] > 500
    assert max(rows for _, rows, _ in asked) == 256
    assert {rows for candidates, rows, _ in asked if candidates > 1} == {96}


@pytest.mark.parametrize("kind", ["subspace", "adapters"])
def test_of_many_labels_only_the_likeliest_are_scored(kind, request, asked):
    rows = tiny.intents()
    tuned = bbt_ipt.tune(rows, subspace=request.getfixturevalue(kind), shots=3, budget=14, out="run")
    assert {answers for *_, answers in asked} == {4}
    assert tuned.record["framing"]["template"].startswith(UNLISTED_INSTRUCTION)
    assert tuned.record["test_score"] > 20  # chance is 4
    test = load_task(rows).test
    evaluation = bbt_ipt.evaluate("run", [row.text for row in test], [row.outputs[0] for row in test])
    assert evaluation.score == tuned.record["test_score"]
    np.testing.assert_allclose(tuned.predict_proba(["good red"]).sum(), 1)


def test_one_row_for_each_of_many_labels(adapters):
    tuned = bbt_ipt.tune(tiny.intents(each=1), test=tiny.intents(each=2)[24:], subspace=adapters, budget=12)
    assert len(tuned.labels) == 24
    assert np.isfinite(tuned.record["train_loss"])


def test_an_instruction_stays_text(task, model, cli):
    facts = json.loads(cli("inspect", task, "--model", model, "--instruction", "Is {text} {good}?", "--json").stdout)
    assert facts["example"]["input"].startswith("Is { text } { good }?\nthe ")


def test_the_estimate_comes_first_and_a_dry_run_stops_there(task, subspace, cli):
    command = ["ist", task, "--subspace", subspace, "--shots", 4]
    assert "32 rows go unused" in cli(*command, "--dry-run").stdout
    assert not list(Path().iterdir())
    said = cli(*command, "--budget", 2)
    assert "32 rows go unused" in said.stderr
    assert "Estimated time" in said.stderr
    assert "Weakest labels" in said.stdout
    assert "--tune adapter" in cli(*command, "--budget", 10**7, "--dry-run").stdout


@pytest.mark.parametrize(
    "method", [*optimizer_names()[:3], "adam", *sorted(set(baseline_names()) - {"in-context", "grpo", "best-of-n"})]
)
def test_an_estimate_counts_about_the_passes_that_the_run_makes(method, task, subspace, model_folder, monkeypatch):
    """At one second for each pass of a row. Demonstrations make a pass several times longer."""
    embeds = method in ("embedding-probe", "setfit")
    rates = estimate.Rates(embedding=1) if embeds else estimate.Rates(first=1, again=1)
    monkeypatch.setattr(estimate, "measure_rates", lambda *_: rates)
    options = dict(method=method, subspace=subspace, probe_model=model_folder("bert"), shots=4, budget=30, steps=4)
    record = (bbt_ipt.baseline if method in baseline_names() else bbt_ipt.tune)(task, **options).record
    passes = record["cost"]["forward_examples"] + 1.3 * record["cost"]["backward_examples"] + record["rows"]["test"]
    assert 0.5 < bbt_ipt.estimate(task, **options)["seconds"] / passes < 2.4


@pytest.mark.parametrize("options", [{"tune": "prompt", "prompt_length": 2}, {"tune": "adapter"}])
def test_a_search_goes_on_from_a_run_after_rows_were_added(options, model):
    test, few, more = (
        [row | {"text": f"a {row['text']}"} for row in tiny.reviews(20)],
        tiny.reviews(32),
        tiny.reviews(70),
    )
    shape = dict(model=model, subspace="random", dim=4, **options)
    first = bbt_ipt.tune(few, test=test, shots=8, budget=40, calibrate=False, out="first", **shape)
    assert any(first.record["z"])
    second = bbt_ipt.tune(more, test=test, init="first", seed=1, budget=12, calibrate=False)
    assert second.record["history"][0]["z"] == first.record["z"]
    assert second.record["start_score"] == first.record["test_score"]
    assert second.record["subspace"] == first.record["subspace"]
    drawn_for_dev = {row_id(row) for row in draw_shots(load_task(more, test), 8, 1).dev}
    assert second.record["rows"]["dev"] == len(drawn_for_dev - set(first._run.trained_on)) < len(drawn_for_dev)


def test_going_on_needs_the_runs_own_subspace(task, run, adapters, model):
    with pytest.raises(BbtIptError, match="another subspace"):
        bbt_ipt.tune(task, init=run, subspace=adapters)
    bbt_ipt.baseline(task, method="zero-shot", model=model, out="plain")
    with pytest.raises(BbtIptError, match="no point in a subspace"):
        bbt_ipt.tune(task, init="plain")
