"""predict, export, inspect and the Tuned object."""

import csv
import json
import re
import tracemalloc
from pathlib import Path

import datasets
import huggingface_hub
import numpy as np
import pytest
import tiny
import torch

import bbt_ipt
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.predicting import Predictions
from bbt_ipt.tasks.columns import ReadOptions
from bbt_ipt.tasks.loading import load_task


@pytest.fixture(scope="module")
def run(task, subspace, tmp_path_factory):
    return bbt_ipt.tune(task, subspace=subspace, budget=20, out=tmp_path_factory.mktemp("run")).folder


def lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("method", ["zero-shot", "calibrated", "embedding-probe", "prompt-tuning", "fine-tuning"])
def test_a_saved_baseline_predicts_what_its_run_reported(task, model_folder, method):
    options = dict(model=model_folder("gpt2"), probe_model=model_folder("bert"), steps=3, shots=4)
    bbt_ipt.baseline(task, method=method, **options).save("run")
    loaded = bbt_ipt.load("run")
    assert (
        loaded.predict([row.text for row in load_task(task).test])
        == json.loads(Path("run/predictions.json").read_text())["test"]
    )
    assert bool(loaded.record["calibration"]) == (method not in ("zero-shot", "embedding-probe"))


def test_prompt_tuning_from_an_ist_run(task, run):
    first = bbt_ipt.load(run).record
    second = bbt_ipt.baseline(task, method="prompt-tuning", init=run, steps=2, learning_rate=0.01).record
    assert second["start_score"] == first["test_score"]
    assert second["cost"]["evaluations"] > first["cost"]["evaluations"]


def test_python_inputs_and_probabilities(run):
    tuned, texts = bbt_ipt.load(run), ["the film was great", "", "the meal was poor"]
    predictions, odds = tuned.predict(texts), tuned.predict_proba(texts)
    assert predictions == [tuned.labels[odds[0].argmax()], None, tuned.labels[odds[2].argmax()]]
    np.testing.assert_allclose(odds.sum(1), [1, np.nan, 1])
    data = datasets.Dataset.from_dict({"sentence": texts})
    assert predictions == tuned.predict(data) == tuned.predict(data.to_pandas()) == tuned.predict(list(data))
    assert tuned.predict([]) == []


def test_label_words_are_for_the_model_alone(model):
    texts = [row["text"] for row in tiny.reviews(20)]
    tuned = bbt_ipt.tune(
        texts,
        [0, 1] * 10,
        test=(["a", "b"], [0, 1]),
        label_words={0: "good", 1: "bad"},
        model=model,
        budget=1,
    )
    assert tuned.record["framing"]["words"] == ("good", "bad")
    assert set(tuned.predict(texts)) == {"0", "1"}


def test_empty_rows_keep_their_place(run, cli):
    Path("in.csv").write_text("id,Text\n1,good\n\n3,\n4,bad\n")
    assert [row["prediction"] is None for row in lines(cli("predict", run, "in.csv"))] == [
        False,
        True,
        True,
        False,
    ]
    rows = lines(cli("predict", run, stdin='good, "very"\r\n\r\nbad\u2028film\n'))
    assert [(row["text"], row["prediction"] is None) for row in rows] == [
        ('good, "very"', False),
        ("", True),
        ("bad\u2028film", False),
    ]


def test_output_keeps_the_users_columns_and_holds_no_formula(run, cli):
    Path("in.jsonl").write_text('{"text": "=1+1", "id": 7, "prediction": "mine"}\n{"text": "b", "@late": [1.5]}\n')
    cli("predict", run, "in.jsonl", "--out", "out.csv")
    header, first, second = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["text", "id", "input_prediction", "'@late", "prediction", "confidence"]
    assert (first[:4], second[:4]) == (["'=1+1", "7", "mine", ""], ["b", "", "", "[1.5]"])
    cli("predict", run, "in.jsonl", "--out", "out.json")
    assert json.loads(Path("out.json").read_text()) == lines(cli("predict", run, "in.jsonl"))
    assert lines(cli("predict", run, "in.jsonl"))[0]["id"] == 7
    cli("predict", run, "in.jsonl", "--out", "in.jsonl", fails="would be lost")


def test_predict_streams(run, monkeypatch):
    monkeypatch.setattr(LocalBackend, "score", lambda self, prompts, inputs: np.zeros((1, len(inputs), 2)))
    tuned, peaks = bbt_ipt.load(run), []
    tuned.predict(["loads the model"])
    for count in (1000, 10_000):
        tiny.write_csv(Path("in.csv"), tiny.reviews(count))
        tracemalloc.start()
        Predictions(tuned, "in.csv", ReadOptions()).write(Path("out.csv"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_pairs_are_joined_as_in_training(model, cli):
    rows = [{"premise": row["text"], "hypothesis": "yes", "label": row["label"]} for row in tiny.reviews(20)]
    tuned = bbt_ipt.baseline(rows, method="calibrated", model=model, out="run")
    Path("in.csv").write_text("a,b\nthe film,no\n")
    cli("predict", "run", "in.csv", fails="--text-column")
    (row,) = lines(cli("predict", "run", "in.csv", "--text-column", "a", "--text-column", "b"))
    assert row["confidence"] == pytest.approx(tuned.predict_proba([("the film", "no")]).max(), abs=1e-4)


AWKWARD = ["the film was <mask> </s> {text}", "yes" + " film" * 400 + " no", " café\r\ngood "]


@pytest.mark.parametrize("name", ["flan", "bart", "pegasus", "roberta", "bert", "gpt2", "llama-chat"])
@pytest.mark.parametrize("kind", ["classification", "choice", "generation"])
def test_the_cards_snippet_reproduces_us_with_real_peft(name, kind, model_folder, monkeypatch):
    if kind == "generation" and "bert" in name:
        return pytest.skip("masked models do not generate")
    data = {
        "classification": tiny.reviews(30, ("very", "very `good```", "no")),
        "choice": tiny.questions(),
        "generation": tiny.rewrites(),
    }
    tuned = bbt_ipt.tune(
        data[kind], model=model_folder(name), subspace="random", dim=3, prompt_length=3, budget=1, shots=2
    )
    monkeypatch.chdir(tuned.export("adapter"))
    snippet = {}
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.S)[1], snippet)
    options = [["red", "very blue"]] * (kind == "choice")
    rows = [{"text": text, "options": options[0]} if options else text for text in AWKWARD]
    assert (
        [snippet["predict"](text, *options) for text in AWKWARD]
        == tuned.predict(rows)
        == bbt_ipt.load(".").predict(rows)
    )
    if kind != "generation":
        scores = torch.stack([snippet["scores"](text, *options) for text in AWKWARD])
        theirs = (scores / snippet.get("TEMPERATURE", 1) + torch.tensor(snippet.get("BIAS", 0))).log_softmax(-1)
        np.testing.assert_allclose(theirs, np.log(tuned.predict_proba(rows)), atol=2e-4)


def test_export_refuses_a_run_without_a_prompt_and_a_used_folder(task, model, run, cli):
    cli("baseline", task, "--method", "zero-shot", "--model", model, "--out", "plain")
    cli("export", "plain", "--out", "adapter", fails="no soft prompt")
    cli("export", run, "--out", "plain", fails="already exists")


def test_hub_repositories(task, run, subspace, cli, monkeypatch):
    repositories = {"someone/space": subspace, "someone/run": str(run)}

    def download(repository, *files, **patterns):
        if repository not in repositories:
            raise OSError("404")
        return repositories[repository]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert (
        json.loads(cli("ist", task, "--subspace", "someone/space", "--budget", 1, "--json").stdout)["subspace"]["dim"]
        == 3
    )
    assert lines(cli("predict", "someone/run", task)) == lines(cli("predict", run, task))
    cli("predict", "someone/else", task, fails="neither a folder nor a hub repository")


def test_inspect_a_task(task, model, cli):
    facts = json.loads(cli("inspect", task, "--model", model, "--max-tokens", 8, "--json").stdout)
    assert (facts["kind"], facts["text_columns"], facts["label_column"]) == (
        "classification",
        ["text"],
        "label",
    )
    assert [(row["label"], row["pool"], row["test"]) for row in facts["labels"]] == [
        ("no", 24, 6),
        ("yes", 24, 6),
    ]
    assert 0 < facts["shortened"] < facts["of_rows"] == 60
    assert "- no\\n- yes" in cli("inspect", task, "--model", model).stdout
    assert len(lines(cli("inspect", task, "--rows"))) == 60


def test_inspect_draws_the_map_and_the_slice(subspace, run, cli):
    facts = json.loads(cli("inspect", subspace, run, "--plot", "map.svg", "--json").stdout)
    distances = {
        task["name"]: np.linalg.norm(np.subtract(task["code"], facts["runs"][0]["z"])) for task in facts["tasks"]
    }
    assert facts["runs"][0]["nearest"][0]["task"] == min(distances, key=distances.get)
    assert "reviews (surrogate)" in Path("map.svg").read_text()
    cli("inspect", run)
    assert Path(f"{run.name}-slice.png").read_bytes().startswith(b"\x89PNG")
