"""The experiments that choose the defaults, on tiny tasks."""

import json
from pathlib import Path

import cloudpickle
import pytest
import tiny
from click.testing import CliRunner

from bbt_ipt.backends.compute import Compute
from bbt_ipt.store.folders import SHIPPED
from bbt_ipt.store.subspaces import load_subspace
from experiments.choosing import defaults, rivals, validation


@pytest.fixture
def gym(suite, monkeypatch):
    Path("gym/splits").mkdir(parents=True)
    Path("gym/tasks").mkdir()
    for path in suite.iterdir():
        Path("gym/tasks", path.stem).mkdir()
        Path("gym/tasks", path.stem, f"train{path.suffix}").write_bytes(path.read_bytes())
    Path("gym/tasks/new").mkdir()
    tiny.write_csv(Path("gym/tasks/new/train.csv"), tiny.reviews(30, ("red", "green", "blue")))
    Path("gym/splits/quick.json").write_text('{"train": ["moods", "questions", "new"]}')
    Path("held_out.json").write_text('{"train": ["moods", "questions", "rewrites"], "test": ["new"]}')
    monkeypatch.setattr(validation, "SPLIT", Path("held_out.json"))
    monkeypatch.setitem(validation.CASES, "clinc-meta", validation.Case("new", 2, ("red",)))
    return ["--gym", "gym", "--results", "out.json", "--case", "clinc-meta"]


def results_of(command, *flags):
    assert CliRunner().invoke(command.main, flags, catch_exceptions=False).exit_code == 0
    return {name: own["clinc-meta"] for name, own in json.loads(Path("out.json").read_text()).items()}


def as_on_a_worker(module):
    """A script's functions travel to a cluster by value, with copies of the globals that they use."""
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.loads(cloudpickle.dumps(module._judge))
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def test_every_setting_of_the_search_runs(gym, subspace, monkeypatch):
    monkeypatch.setattr(defaults, "_judge", as_on_a_worker(defaults))
    results = results_of(defaults, *gym, "--subspace", subspace, "--budget", "16")
    assert list(results) == list(defaults.SETTINGS)
    assert len({own["train_loss"] for own in results.values()}) > len(results) / 2


def test_the_rivals_variants_differ_and_setfit_claims_no_validation_loss(gym, model, model_folder, monkeypatch):
    arms = {str(rate): {"method": "prompt-tuning", "steps": 2, "learning_rate": rate} for rate in (0.1, 0.3)}
    arms["setfit"] = {"method": "setfit", "steps": 1, "probe_model": model_folder("bert")}
    monkeypatch.setattr(rivals, "ARMS", arms)
    monkeypatch.setattr(rivals, "GYM", Path("gym"))
    table = validation.judge_all(rivals._judge, arms, ["clinc-meta"], Compute(model=model), Path("out.json"))
    results = {name: own["clinc-meta"] for name, own in json.loads(Path("out.json").read_text()).items()}
    assert results["0.1"]["loss"] != results["0.3"]["loss"]
    assert "loss" not in results["setfit"] and "| setfit |" in table


def test_the_shipped_subspace_never_saw_the_tasks_that_chose_its_settings():
    trained_on = {task.name for task in load_subspace(SHIPPED / "flan-t5-small").tasks}
    split = json.loads(validation.SPLIT.read_text())
    assert {case.task for case in validation.CASES.values()} == set(split["test"])
    assert trained_on <= set(split["train"]) - set(split["test"])
