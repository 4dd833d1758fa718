"""Searches in a subspace of adapters."""

from pathlib import Path

import numpy as np
import pytest

import bbt_ipt
from bbt_ipt.measures.metrics import measure
from bbt_ipt.optimizers.protocol import prior
from bbt_ipt.store.folders import SHIPPED
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tuning.jobs.labels import ADAPTER_PRIOR


@pytest.mark.parametrize("optimizer", ["surrogate", "cma", "ng:TwoPointsDE", "adam"])
@pytest.mark.parametrize("name", ["moods.csv", "questions.jsonl", "rewrites.jsonl"])
def test_every_optimizer_lowers_the_loss_of_every_kind_from_the_untouched_model(suite, adapters, optimizer, name):
    record = bbt_ipt.tune(
        suite / name, subspace=adapters, optimizer=optimizer, budget=40, shots=3, readout=False
    ).record
    assert record["train_loss"] < record["history"][0]["train_loss"]
    assert record["start_score"] == record["ladder"]["untuned"]
    assert record["cost"]["evaluations"] <= 40
    assert (record["cost"]["backward_examples"] > 0) == (optimizer == "adam")
    assert (record["config"]["tune"], record["prompt_length"], record["seen"]) == ("adapter", 0, True)


@pytest.mark.parametrize("name", ["bart", "roberta", "llama-chat", "opt"])
def test_a_random_subspace_needs_no_step_size_and_its_run_predicts_its_score(name, task, model_folder):
    options = dict(model=model_folder(name), tune="adapter", dim=6, budget=30, shots=6, readout=False)
    record = bbt_ipt.tune(task, out="run", **options).record
    assert record["train_loss"] < 0.95 * record["history"][0]["train_loss"]
    rows = load_task(task).test
    predictions = bbt_ipt.load("run").predict([row.text for row in rows])
    assert measure("macro_f1", predictions, [row.outputs for row in rows]) == record["test_score"]


def test_cma_reaches_adams_loss_with_the_prior(task, model):
    options = dict(model=model, tune="adapter", dim=4, shots=6, readout=False)
    cma, adam = (
        bbt_ipt.tune(task, optimizer=name, budget=n, **options).record for name, n in (("cma", 250), ("adam", 120))
    )
    ours, theirs = (
        min(
            check["train_loss"] + prior(ADAPTER_PRIOR / own["rows"]["train"], np.array(check["z"]))
            for check in own["history"]
        )
        for own in (cma, adam)
    )
    assert ours < 1.01 * theirs < 0.9 * cma["history"][0]["train_loss"]


def test_inspect_draws_the_map_and_the_slice(task, adapters, model, cli):
    cli("ist", task, "--subspace", adapters, "--budget", 16, "--shots", 2, "--out", "learned")
    cli("ist", task, "--model", model, "--tune", "adapter", "--dim", 2, "--budget", 16, "--shots", 2, "--out", "drawn")
    assert "with its code" in cli("inspect", adapters, "learned").stdout
    cli("inspect", "drawn")
    assert {path.name for path in Path().glob("*.png")} == {"tiny-map.png", "drawn-slice.png"}


def test_flags_of_the_other_kind_are_refused(task, subspace, adapters, suite, model, cli):
    cli("ist", task, "--subspace", subspace, "--tune", "adapter", fails="is of prompts")
    cli("ist", task, "--subspace", adapters, "--prompt-length", 3, fails="no --prompt-length")
    cli("ist", task, "--subspace", adapters, "--layers", 1, fails="--subspace random")
    cli("msf", suite, "--model", model, "--tune", "adapter", "--hidden", 4, fails="--hidden means nothing")


@pytest.mark.parametrize("name", ["flan-t5-small", "flan-t5-base", "SmolLM2-135M-Instruct"])
def test_the_shipped_subspaces_are_small_and_begin_at_the_untouched_model(name):
    subspace = load_subspace(f"{name}-adapter")
    assert sum(path.stat().st_size for path in (SHIPPED / f"{name}-adapter").iterdir()) < 5e6
    assert subspace.model.name.endswith(name)
    assert subspace.dim <= 100
    assert subspace.centre.changes_nothing
    assert not subspace.decode(np.ones((1, subspace.dim))).changes_nothing
