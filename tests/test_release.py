"""The two promises: programs written against a release keep working, and what it saved keeps opening.

The fixtures were written by the release itself, and are never written again.
"""

import inspect
import json
import shutil
from pathlib import Path
from typing import get_type_hints

import numpy as np
import pytest
import tiny
from peft import PeftModel

import bbt_ipt
from bbt_ipt.api import keywords
from bbt_ipt.backends import server
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.models import loading, sentences
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt_cli.main import main

FIXTURES = Path(__file__).parent / "fixtures"
RELEASE = json.loads((FIXTURES / "release-0.1/expected.json").read_text())
SURFACE = RELEASE["surface"]
FORMAT_1 = json.loads((FIXTURES / "expected.json").read_text())
FORMAT_2 = json.loads((FIXTURES / "expected-2.json").read_text())


@pytest.fixture
def left_behind(model_folder, monkeypatch):
    """The working folder as the release left it. Its files name the model without a path."""
    for module in (loading, sentences):
        monkeypatch.setattr(module, "model_name", str)
    shutil.copytree(FIXTURES / "release-0.1", ".", dirs_exist_ok=True)
    for name in ("flan", "bert"):
        shutil.copytree(model_folder(name), name)


def assert_accepts(function, released):
    parameters = list(inspect.signature(function).parameters.values())
    by_name = {parameter.name: parameter for parameter in parameters}
    for place, (name, kind, default) in enumerate(released):
        assert by_name[name].kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or parameters[place].name == name
        assert default == "required" or json.loads(json.dumps(by_name[name].default)) == default
    added = by_name.keys() - {name for name, _, _ in released}
    assert all(by_name[name].default is not inspect.Parameter.empty for name in added)


def test_exported_names_keep_their_arguments():
    assert set(SURFACE["names"]) <= set(bbt_ipt.__all__)
    for name, released in SURFACE["signatures"].items():
        assert_accepts(getattr(bbt_ipt, name), released)
    for name, released in SURFACE["tuned"].items():
        member = getattr(bbt_ipt.Tuned, name)
        assert callable(member) == bool(released)
        if released:
            assert_accepts(member, released)


@pytest.mark.parametrize("name", SURFACE["keywords"])
def test_functions_keep_their_keywords(name):
    typed = {"load": keywords.Placement, "serve": keywords.Placement, "learn_subspace": keywords.Learning}.get(
        name, keywords.Tuning
    )
    assert set(SURFACE["keywords"][name]) <= set(get_type_hints(typed))


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_commands_keep_their_flags_and_choices(name):
    parameters = {flag: own for own in main.commands[name].params for flag in [*own.opts, *own.secondary_opts]}
    for flag, choices in SURFACE["commands"][name].items():
        assert set(choices) <= set(getattr(parameters[flag].type, "choices", ()))


def test_the_server_keeps_its_routes_and_limits(model):
    limits = server.Limits()
    paths = server.make_app(LocalBackend(loading.load_model(model)), limits, None).openapi()["paths"]
    assert all(set(methods) <= set(paths[path]) for path, methods in SURFACE["routes"].items())
    assert all(getattr(limits, name) >= most for name, most in SURFACE["limits"].items())


def assert_ends_as_the_release_would(folder, outcome):
    tuned = bbt_ipt.load(folder)
    for key in ("z", "test_score", "train_loss"):
        assert tuned.record[key] == pytest.approx(outcome[key], abs=1e-3)
    np.testing.assert_allclose(tuned.predict_proba(RELEASE["texts"]), outcome["probabilities"], atol=1e-3)


@pytest.mark.parametrize("name", RELEASE["work"])
def test_interrupted_work_goes_on_with_the_settings_that_it_began_with(name, left_behind):
    work, folder = RELEASE["work"][name], f"interrupted-{name}"

    def run(out):
        """The result, and how many forward passes it took."""
        stock, passes = tiny.build("flan"), []
        stock[0].name_or_path = "flan"
        stock[0].decoder.block[0].layer[0].SelfAttention.o.register_forward_hook(lambda *_: passes.append(None))
        getattr(bbt_ipt, work["function"])(work["data"], out=out, **work["keywords"] | {"model": stock[0]})
        return len(passes)

    Path("afresh").mkdir()
    shutil.copy(Path(folder, "config.json"), "afresh")
    assert run(folder) < run("afresh")
    if name == "msf":
        np.testing.assert_allclose(load_subspace(folder).codes, work["outcome"]["codes"], atol=1e-3)
    else:
        assert_ends_as_the_release_would(folder, work["outcome"])


def test_a_sweep_skips_its_finished_cells_and_resumes_the_broken_one(left_behind):
    result = bbt_ipt.sweep(["suite/moods.csv"], out="sweep", **RELEASE["sweep"]["keywords"])
    assert [cell.status for cell in result.cells] == ["finished", "done"]
    for cell in result.cells:
        assert_ends_as_the_release_would(cell.folder, RELEASE["sweep"]["outcomes"][cell.method])
    assert bbt_ipt.compare("sweep").data["groups"][0]["methods"] == ["calibrated", "cma"]


def test_an_exported_adapter_opens_here_and_in_peft(left_behind):
    assert_ends_as_the_release_would("adapter", RELEASE["work"]["cma"]["outcome"])
    prompt = PeftModel.from_pretrained(tiny.build("flan")[0], "adapter").get_prompt(1)[0]
    np.testing.assert_array_equal(prompt.detach(), bbt_ipt.load("adapter").prompt)


@pytest.mark.parametrize("name", ["run-1", "probe-1"])
def test_a_run_of_format_1_opens_whole(name, left_behind):
    tuned = bbt_ipt.load(FIXTURES / name)
    assert tuned.record == json.loads((FIXTURES / name / "run.json").read_text())
    np.testing.assert_allclose(tuned.predict_proba(FORMAT_1["texts"]), FORMAT_1[name], atol=1e-3)
    assert "<svg" in bbt_ipt.compare(FIXTURES / name).html()


def test_a_subspace_of_format_1_opens_whole(task, model):
    folder = FIXTURES / "subspace-1"
    assert json.loads((folder / "subspace.json").read_text()).items() <= bbt_ipt.inspect(folder).items()
    decoded = load_subspace(folder).decode(np.array([[1.0, -1.0]]))
    np.testing.assert_allclose(decoded.values[0, 0], FORMAT_1["decoded"], atol=1e-5)
    assert len(bbt_ipt.tune(task, subspace=folder, model=model, budget=2).record["z"]) == 2


def test_a_run_of_format_2_opens_whole(left_behind):
    tuned = bbt_ipt.load(FIXTURES / "run-2")
    assert tuned.record == json.loads((FIXTURES / "run-2/run.json").read_text())
    np.testing.assert_allclose(tuned.predict_proba(FORMAT_2["texts"]), FORMAT_2["probabilities"], atol=1e-3)


def test_a_subspace_of_format_2_opens_whole(task, model):
    folder = FIXTURES / "subspace-2"
    assert json.loads((folder / "subspace.json").read_text()).items() <= bbt_ipt.inspect(folder).items()
    decoded = load_subspace(folder).decode(np.array([[1.0, -1.0]]))
    np.testing.assert_allclose(decoded.values[0, 0, 0, :8], FORMAT_2["decoded"], atol=1e-5)
    assert len(bbt_ipt.tune(task, subspace=folder, model=model, budget=2).record["z"]) == 2
