"""Adds a method, an objective, an optimizer and a backend with the very code that docs/internals.md shows."""

import re
import sys
import tomllib
from pathlib import Path
from types import ModuleType

import pytest

import bbt_ipt
from bbt_ipt.backends import BACKENDS, BackendRow
from bbt_ipt.optimizers import OPTIMIZERS
from bbt_ipt.tuning.methods import METHODS, MethodRow
from bbt_ipt.tuning.objectives import OBJECTIVES, ObjectiveRow

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/internals.md").read_text()


@pytest.fixture(autouse=True)
def extended(monkeypatch):
    """Each example is a block with the new file, and then a block with the row for its table."""
    examples = re.findall(r"```py\n# (\S+)\.py\n(.*?)```.*?```py\n(.*?)```", PAGE, re.S)
    for table, (path, code, row) in zip((METHODS, OBJECTIVES, OPTIMIZERS, BACKENDS), examples, strict=True):
        module = ModuleType(path.replace("/", "."))
        exec(code, vars(module))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        ((name, value),) = eval(
            f"{{{row}}}", {"MethodRow": MethodRow, "ObjectiveRow": ObjectiveRow, "BackendRow": BackendRow}
        ).items()
        monkeypatch.setitem(table, name, value)


def test_a_new_method_runs_predicts_and_is_compared(task, model):
    result = bbt_ipt.sweep([task], methods=["zero-shot", "random-prompt"], seeds=[0], model=model)
    tuned = bbt_ipt.load(result.cells[1].folder)
    assert tuned.prompt.shape == (10, 16)
    assert tuned.predict(["the film"])[0] in tuned.labels
    assert bbt_ipt.compare("runs").data["groups"][0]["methods"] == ["zero-shot", "random-prompt"]


@pytest.mark.parametrize("optimizer", ["surrogate", "cma"])
def test_a_new_objective_is_minimized(task, model, optimizer):
    options = dict(model=model, dim=4, shots=4, budget=60, optimizer=optimizer)
    record = bbt_ipt.tune(task, loss="worst-row", **options).record
    assert record["train_loss"] < record["history"][0]["train_loss"]
    assert record["history"][0]["train_loss"] > bbt_ipt.tune(task, **options).record["history"][0]["train_loss"]


def test_a_new_optimizer_searches(task, subspace):
    record = bbt_ipt.tune(task, subspace=subspace, optimizer="hill-climber", budget=30).record
    assert record["method"] == "hill-climber"
    assert record["train_loss"] < record["history"][0]["train_loss"]


def test_a_new_backend_scores(task, subspace, caplog):
    options = dict(subspace=subspace, budget=12, shots=2)
    with caplog.at_level("INFO", "bbt_ipt"):
        there = bbt_ipt.tune(task, backend="logged://", **options).record
    assert there["z"] == bbt_ipt.tune(task, **options).record["z"]
    assert "1 candidates on 4 rows" in caplog.text


def test_the_listing_the_docs_and_the_import_rules_show_one_architecture():
    (contract, *_) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = [layer.split(" | ") for layer in contract["layers"]]
    documented = [re.findall(r"`(\w+)", row) for row in re.findall(r"^\| \d \| (`.*?)\|", PAGE, re.M)]
    assert documented == layers
    assert len(layers) <= 7
    assert len(list(ROOT.glob("bbt_ipt/*.py"))) <= 5
