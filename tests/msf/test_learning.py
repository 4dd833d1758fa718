import json
from pathlib import Path

import numpy as np
import pytest
import torch

import bbt_ipt
from bbt_ipt.core.records import Framing
from bbt_ipt.msf import learning, stage_one
from bbt_ipt.msf.autoencoder import AutoEncoder
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt.subspaces.prompt import decode

SMALL = ["--prompt-length", 3, "--prompt-steps", 2, "--steps", 3, "--shots", 2]


def test_a_subspace_knows_its_model_and_tasks(subspace, model):
    loaded = load_subspace(subspace)
    assert (loaded.model.name, loaded.prompt_length, loaded.dim) == (model, 4, 3)
    assert {task.kind for task in loaded.tasks} == {"classification", "choice", "generation"}
    np.testing.assert_allclose(loaded.codes.mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(loaded.codes.std(0), 1, atol=1e-3)
    assert [check.step for check in loaded.record.history][-2:] == [16, 18]
    assert "questions" in (Path(subspace) / "README.md").read_text()


@pytest.mark.parametrize("dim", [4, 9])
def test_the_autoencoder_starts_as_a_copy_and_exports_in_the_models_units(dim):
    prompts = torch.randn(5, 3, 8, generator=torch.Generator().manual_seed(0))
    coder = AutoEncoder(prompts, dim, hidden=32, seed=0)
    weights = coder.export(scale=10)
    codes = (10 * prompts).flatten(1) @ weights["encoder_weight"] + weights["encoder_bias"]
    torch.testing.assert_close(codes, coder.codes(), atol=1e-3, rtol=0)
    torch.testing.assert_close(decode(weights, codes), 10 * prompts, atol=0.3, rtol=0)


def test_prompts_are_reused_when_only_the_dimension_changes(suite, model, cli, monkeypatch):
    printed = cli("msf", suite, "--model", model, "--dim", 2, *SMALL).stdout
    assert "own prompt" in printed
    assert "reconstructed" in printed
    monkeypatch.setattr(stage_one, "tune_task", None)
    result = cli("msf", suite, "--model", model, "--dim", 101, *SMALL)
    assert "Reusing 4 of 4" in result.stderr
    assert "at most 100 dimensions" in result.stderr


def test_settling_improves_the_centre_and_moves_no_code(suite, model):
    def learned(centre_steps):
        small = dict(dim=3, prompt_length=3, prompt_steps=4, steps=2, shots=8, centre_steps=centre_steps)
        return bbt_ipt.learn_subspace(suite, model=model, **small)

    def loss_at_centre(folder):
        runs = (bbt_ipt.tune(task, subspace=folder, budget=1) for task in suite.iterdir())
        return sum(run.record["train_loss"] for run in runs)

    before, after = learned(0), learned(40)
    np.testing.assert_array_equal(load_subspace(before).codes, load_subspace(after).codes)
    assert loss_at_centre(after) < loss_at_centre(before)


def test_codes_with_the_tasks_labels_come_first_and_then_those_of_its_kind(subspace):
    loaded = load_subspace(subspace)
    names = {tuple(task.code): task.name for task in loaded.tasks}

    def order(kind, *words):
        return [names[tuple(code)] for code in loaded.codes_like(Framing(kind, "{text}", 8, words, words))]

    assert order("classification", "Good", "so-so")[:2] == ["moods", "colours"]
    assert order("classification", "green", "red")[:2] == ["colours", "moods"]
    assert order("generation")[0] == "rewrites"


def test_no_task_is_left_with_the_random_start(suite, model, cli, monkeypatch):
    monkeypatch.setattr(stage_one, "_RATE", -1.0)  # so that tuning only does harm
    cli("msf", suite, "--model", model, "--dim", 3, "--out", "space", *SMALL)
    assert len(np.unique(load_subspace("space").codes.round(2), axis=0)) == 4


def test_an_unusable_task_is_a_named_skip(suite, model_folder, cli):
    result = cli("msf", suite, "--model", model_folder("roberta"), "--dim", 2, "--json", *SMALL)
    record = json.loads(result.stdout)
    assert list(record["skipped"]) == ["rewrites"]
    assert [task["name"] for task in record["tasks"]] == ["colours", "moods", "questions"]
    assert "Skipping rewrites" in result.stderr


def test_a_split_picks_the_tasks(suite, model_folder, cli):
    Path("split.json").write_text('{"train": ["moods", "rewrites"], "test": ["colours"]}')
    folder = bbt_ipt.learn_subspace(
        suite, split="split.json", model=model_folder("llama-chat"), prompt_steps=1, steps=1
    )
    assert [task.name for task in load_subspace(folder).tasks] == ["moods", "rewrites"]
    cli(
        "msf",
        suite,
        "--split",
        "split.json",
        "--model",
        model_folder("bert"),
        fails="at least two usable tasks",
    )
    Path("split.json").write_text('{"train": ["moods", "absent"]}')
    cli("msf", suite, "--split", "split.json", fails="no task 'absent'")


def test_the_shipped_subspace_is_small_and_has_its_card():
    from bbt_ipt.core.settings import DEFAULT_MODEL, DEFAULT_SUBSPACE
    from bbt_ipt.store.folders import SHIPPED

    shipped, folder = load_subspace(DEFAULT_SUBSPACE), SHIPPED / DEFAULT_SUBSPACE
    card = (folder / "README.md").read_text()
    assert shipped.model.name == DEFAULT_MODEL
    assert sum(path.stat().st_size for path in folder.iterdir()) < 10_000_000
    assert "research only" in card
    assert all(task.name in card for task in shipped.tasks)


@pytest.mark.parametrize("change", [-5, 5])
def test_msf_says_when_reconstruction_is_worse_than_its_start(change, subspace, caplog):
    record = load_subspace(subspace).record
    tasks = [task.model_copy(update={"reconstructed_score": task.start_score + change}) for task in record.tasks]
    learning._warn_if_worse(record.model_copy(update={"tasks": tasks}))
    assert ("worse than its start" in caplog.text) == (change < 0)
