"""The two promises: programs written against a release keep working, and what it saved keeps opening.

The fixtures were written by the releases themselves, and are never written again.
"""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from peft import PeftModel

import bbt_ipt
from bbt_ipt.api.keywords import split_keywords
from bbt_ipt.backends import server
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.models import loading, sentences
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt_cli.main import main

FIXTURES = Path(__file__).parent / "fixtures"
FIRST, SECOND, THIRD = (
    json.loads((FIXTURES / f"release-{name}/expected.json").read_text()) for name in ("0.1", "14656f2", "c2c3ad8")
)
FORMAT_1 = json.loads((FIXTURES / "expected.json").read_text())
FORMAT_2 = json.loads((FIXTURES / "expected-2.json").read_text())
TEXTS = FIRST["texts"]
REMOVED = {"cuda_graphs", "--cuda-graphs", "recipe_changes", "derived", "msf --sentence-model"}
"""Each has its upgrade step in the changelog, if the docs ever showed it."""
each_surface = pytest.mark.parametrize(
    "surface", [release["surface"] for release in (FIRST, SECOND, THIRD)], ids=["first", "second", "third"]
)


@pytest.fixture
def left_behind(model_folder, talker, monkeypatch):
    """Makes the working folder as a release left it. Its files name the models without a path."""
    for module in (loading, sentences):
        monkeypatch.setattr(module, "model_name", str)
    for name in ("flan", "bert", "llama-chat"):
        shutil.copytree(model_folder(name), name)
    shutil.copytree(talker, "talker")
    return lambda release: shutil.copytree(FIXTURES / f"release-{release}", ".", dirs_exist_ok=True)


def assert_accepts(function, released):
    parameters = list(inspect.signature(function).parameters.values())
    by_name = {parameter.name: parameter for parameter in parameters}
    for place, (name, kind, default) in enumerate(released):
        assert by_name[name].kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or parameters[place].name == name
        assert default == "required" or json.loads(json.dumps(by_name[name].default)) == default
    added = by_name.keys() - {name for name, _, _ in released}
    assert all(by_name[name].default is not inspect.Parameter.empty for name in added)


@each_surface
def test_exported_names_keep_their_arguments(surface):
    assert set(surface["names"]) <= set(bbt_ipt.__all__)
    for name, released in surface["signatures"].items():
        assert_accepts(getattr(bbt_ipt, name), released)
    for name, released in surface["tuned"].items():
        member = getattr(bbt_ipt.Tuned, name)
        assert callable(member) == bool(released)
        if released:
            assert_accepts(member, released)


def test_functions_keep_their_keywords():
    keywords = THIRD["surface"]["keywords"]
    assert split_keywords(dict.fromkeys(set(keywords["Tuning"]) - REMOVED)).settings == {}
    of_msf = set(keywords["Learning"]) - REMOVED - {"sentence_model"}
    assert split_keywords(dict.fromkeys(of_msf), MsfSettings.model_fields).settings == {}
    assert set(THIRD["surface"]["classifier"]) - REMOVED <= set(bbt_ipt.Classifier().get_params())


@each_surface
def test_commands_keep_their_flags_and_choices(surface):
    for name, flags in surface["commands"].items():
        options = {
            flag: option for option in main.commands[name].params for flag in option.opts + option.secondary_opts
        }
        for flag, choices in flags.items():
            if not REMOVED & {flag, f"{name} {flag}"}:
                assert set(choices) - REMOVED <= set(getattr(options[flag].type, "choices", ()))


@each_surface
def test_the_server_keeps_its_routes_and_limits(surface, model):
    limits = server.Limits()
    paths = server.make_app(LocalBackend(loading.load_model(model)), limits, None).openapi()["paths"]
    assert all(set(methods) <= set(paths[path]) for path, methods in surface["routes"].items())
    assert all(getattr(limits, name) >= most for name, most in surface["limits"].items())


def assert_is_the_releases(folder, outcome):
    if "codes" in outcome:
        return np.testing.assert_allclose(load_subspace(folder).codes, outcome["codes"], atol=1e-3)
    tuned = bbt_ipt.load(folder)
    for key in ("z", "train_loss"):
        assert tuned.record[key] == pytest.approx(outcome[key], abs=1e-3)
    if "probabilities" in outcome:
        np.testing.assert_allclose(tuned.predict_proba(TEXTS), outcome["probabilities"], atol=1e-3)
    else:
        assert tuned.predict(TEXTS) == outcome["predictions"]


def assert_holds(today, written):
    """All that was written is still there, but for what belongs to the format itself."""
    for key in written.keys() - {"format", "edition", "seals"}:
        if isinstance(written[key], dict):
            assert_holds(today[key], written[key])
        else:
            assert today[key] == written[key]


@pytest.mark.parametrize("name", SECOND["finished"])
def test_finished_work_opens_whole_and_is_saved_in_todays_format(name, left_behind, cli):
    left_behind("14656f2")
    assert_is_the_releases(name, SECOND["finished"][name])
    cli("inspect", name, "--no-plot")
    if name != "msf":
        assert_holds(bbt_ipt.load(name).record, json.loads(Path(name, "run.json").read_text()))
        assert_is_the_releases(bbt_ipt.load(name).save("again"), SECOND["finished"][name])
        assert json.loads(Path("again/run.json").read_text())["format"] == 4


@pytest.mark.parametrize("name", THIRD["finished"])
def test_each_job_and_each_kind_of_subspace_opens_whole_and_answers_the_same(name, left_behind, cli):
    left_behind("c2c3ad8")
    assert_is_the_releases(name, THIRD["finished"][name])
    cli("inspect", name, "--no-plot")
    (written,) = (path for path in Path(name).iterdir() if path.name in ("run.json", "subspace.json"))
    opened = bbt_ipt.load(name).record if written.name == "run.json" else bbt_ipt.inspect(name)
    assert_holds(opened, json.loads(written.read_text()))


def resume(work, out):
    """How many forward passes it took."""
    stock, passes = tiny.build("flan")[0], []
    stock.name_or_path = "flan"
    stock.decoder.block[-1].layer[0].SelfAttention.o.register_forward_hook(lambda *_: passes.append(None))
    getattr(bbt_ipt, work["function"])(work["data"], out=out, **work["keywords"] | {"model": stock})
    return len(passes)


@pytest.mark.parametrize("name", ["prompt", "adapter", "lora", "msf"])
def test_interrupted_work_goes_on_with_the_settings_that_it_began_with(name, left_behind):
    left_behind("14656f2")
    work, folder, outcome = SECOND["work"][name], f"interrupted-{name}", SECOND["finished"][name]
    Path("afresh").mkdir()
    shutil.copy(Path(folder, "config.json"), "afresh")
    assert resume(work, folder) < resume(
        work | {"keywords": work["keywords"] | ({"prompt_dir": "new"} if name == "msf" else {})}, "afresh"
    )
    if name == "msf":
        assert_is_the_releases(folder, outcome)
    else:
        record = bbt_ipt.load(folder).record
        assert (record["z"], record["train_loss"]) == (
            pytest.approx(outcome["z"]),
            pytest.approx(outcome["train_loss"]),
        )


@pytest.mark.parametrize(
    ("release", "name"), [("0.1", "surrogate"), ("0.1", "cma"), ("0.1", "prompt-tuning"), ("14656f2", "generation")]
)
def test_work_that_no_longer_applies_is_done_again_and_kept(release, name, left_behind, caplog):
    left_behind(release)
    work, folder = (FIRST if release == "0.1" else SECOND)["work"][name], Path(f"interrupted-{name}")
    resume(work, folder)
    assert sum(record.message.endswith("again.") for record in caplog.records) == 1
    assert list(folder.glob("earlier-work/**/*.safetensors"))
    assert bbt_ipt.load(folder).record["config"]["readout"] is False


def test_the_first_releases_msf_ends_as_it_would_have(left_behind):
    left_behind("0.1")
    resume(FIRST["work"]["msf"], "interrupted-msf")
    assert_is_the_releases("interrupted-msf", FIRST["work"]["msf"]["outcome"])


def test_a_sweep_skips_its_finished_cells_and_resumes_the_broken_one(left_behind):
    left_behind("0.1")
    result = bbt_ipt.sweep(["suite/moods.csv"], out="sweep", dtype="float32", **FIRST["sweep"]["keywords"])
    assert [cell.status for cell in result.cells] == ["finished", "done"]
    for cell in result.cells:
        assert_is_the_releases(cell.folder, FIRST["sweep"]["outcomes"][cell.method])
    assert bbt_ipt.compare("sweep").data["groups"][0]["methods"] == ["calibrated", "cma"]


def test_an_exported_adapter_opens_here_and_in_peft(left_behind):
    left_behind("0.1")
    assert_is_the_releases("adapter", FIRST["work"]["cma"]["outcome"])
    prompt = PeftModel.from_pretrained(tiny.build("flan")[0], "adapter").get_prompt(1)[0]
    np.testing.assert_array_equal(prompt.detach(), bbt_ipt.load("adapter").prompt)


@pytest.mark.parametrize(("name", "expected"), [("run-1", FORMAT_1), ("probe-1", FORMAT_1), ("run-2", FORMAT_2)])
def test_a_run_of_each_format_opens_whole(name, expected, left_behind):
    tuned = bbt_ipt.load(FIXTURES / name)
    assert_holds(tuned.record, json.loads((FIXTURES / name / "run.json").read_text()))
    np.testing.assert_allclose(
        tuned.predict_proba(expected["texts"]), expected.get(name) or expected["probabilities"], atol=1e-3
    )
    assert "<svg" in bbt_ipt.compare(FIXTURES / name).html()


@pytest.mark.parametrize(("name", "expected"), [("subspace-1", FORMAT_1), ("subspace-2", FORMAT_2)])
def test_a_subspace_of_each_format_opens_whole(name, expected, task, model):
    folder = FIXTURES / name
    assert_holds(bbt_ipt.inspect(folder), json.loads((folder / "subspace.json").read_text()))
    decoded = load_subspace(folder).decode(np.array([[1.0, -1.0]])).values.flatten()
    np.testing.assert_allclose(decoded[: len(expected["decoded"])], expected["decoded"], atol=1e-5)
    assert len(bbt_ipt.tune(task, subspace=folder, model=model, budget=2).record["z"]) == 2
