"""predict and the Tuned object."""

import csv
import json
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pytest
import tiny
from helpers import lines

import bbt_ipt
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.tasks.loading import load_task


@pytest.mark.parametrize("method", ["zero-shot", "calibrated", "embedding-probe", "prompt-tuning", "fine-tuning"])
def test_a_saved_baseline_predicts_what_its_run_reported(task, model_folder, method):
    options = dict(model=model_folder("gpt2"), probe_model=model_folder("bert"), steps=3, shots=4)
    bbt_ipt.baseline(task, method=method, **options).save("run")
    loaded = bbt_ipt.load("run")
    assert (
        loaded.predict([row.text for row in load_task(task).test])
        == json.loads(Path("run/predictions.json").read_text())["test"]
    )
    assert bool(loaded.record["calibration"]) == (method not in ("zero-shot", "embedding-probe", "prompt-tuning"))


def test_prompt_tuning_from_an_ist_run(task, subspace):
    # A readout would fit the dev rows, and the second run would then calibrate on those too.
    first = bbt_ipt.tune(task, subspace=subspace, budget=20, readout=False, out="first").record
    second = bbt_ipt.baseline(task, method="prompt-tuning", init="first", steps=2, learning_rate=0.01).record
    assert second["rows"]["train"] == first["rows"]["train"]
    assert second["start_score"] == first["ladder"]["tuned"]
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


def test_predict_streams(task, model, monkeypatch):
    monkeypatch.setattr(LocalBackend, "log_probs", lambda self, prompts, inputs: np.zeros((1, len(inputs), 2)))
    tuned, peaks = bbt_ipt.baseline(task, method="zero-shot", model=model), []
    tuned.predict(["loads the model"])
    for count in (1000, 5000):
        tiny.write_csv(Path("in.csv"), tiny.reviews(count))
        tracemalloc.start()
        tuned.predict_file("in.csv").write("out.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 100 * 4000  # a row that was kept would take several hundred bytes


def test_pairs_are_joined_as_in_training(model, cli):
    rows = [{"premise": row["text"], "hypothesis": "yes", "label": row["label"]} for row in tiny.reviews(20)]
    tuned = bbt_ipt.baseline(rows, method="calibrated", model=model, out="run")
    Path("in.csv").write_text("a,b\nthe film,no\n")
    cli("predict", "run", "in.csv", fails="--text-column")
    (row,) = lines(cli("predict", "run", "in.csv", "--text-column", "a", "--text-column", "b"))
    assert row["confidence"] == pytest.approx(tuned.predict_proba([("the film", "no")]).max(), abs=1e-4)
