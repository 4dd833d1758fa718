"""Rules that hold for any rows and any command, and the right values of what once went wrong."""

import datetime
import shutil
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pytest
import tiny
import torch
from fastapi.testclient import TestClient
from helpers import prompted
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.model_selection import cross_val_predict

import bbt_ipt
from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.wire import Limits
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.memory import PeakMemory
from bbt_ipt.core.records import Example, Inputs
from bbt_ipt.inference import endpoint
from bbt_ipt.inference.answering import Answerer
from bbt_ipt.measures.metrics import measure
from bbt_ipt.models.places import hooked
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.runner import prepare
from bbt_ipt.store.runs import read_run
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.shots import row_id


@pytest.fixture(scope="module")
def client(run):
    with TestClient(endpoint.make_app(Answerer(read_run(run), Compute()), Limits(), None)) as made:
        yield made


@settings(max_examples=4)
@given(st.integers(20, 50), st.integers(5, 40), st.integers(0, 9), st.booleans())
def test_no_row_that_fitted_anything_is_ever_a_dev_or_test_row(subspace, before, added, seed, from_export):
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        first = bbt_ipt.tune(tiny.reviews(before), subspace=subspace, shots=4, budget=2, out=Path(scratch, "run"))
        init = first.export(Path(scratch, "export")) if from_export else first.folder
        drawn, draw = [], prepare.draw
        patch.setattr(prepare, "draw", lambda job: drawn.append(draw(job)) or drawn[-1])
        second = bbt_ipt.tune(tiny.reviews(before + added), init=init, subspace=subspace, budget=2, seed=seed)
    assert not set(first._run.trained_on) & set(map(row_id, drawn[0].dev + tuple(second._test_rows)))
    assert not set(second._run.trained_on) & set(map(row_id, second._test_rows))


@settings(max_examples=25)
@given(
    st.sampled_from([("predict", "--out"), ("evaluate", "--errors"), ("evaluate", "--html")]),
    st.sampled_from(["train.csv", "new.csv", "run/run.json", "run/predictions.json", "run/prompt.safetensors"]),
    st.sampled_from(["", "./", "run/../"]),
)
def test_no_command_writes_over_its_input_or_a_runs_files(cli, task, subspace, command, target, detour):
    if not Path("run").exists():
        shutil.copy(shutil.copy(task, "train.csv"), "new.csv")
        cli("ist", "train.csv", "--subspace", subspace, "--budget", 1, "--out", "run")
    kept = Path(target).read_bytes()
    cli(command[0], "run", "new.csv", command[1], detour + target, fails="Choose another name")
    assert Path(target).read_bytes() == kept


@given(
    st.lists(st.sampled_from(["good", None, {}, {"id": 17}, {"body": "a"}, {"text": "bad"}]), min_size=1, max_size=4)
)
def test_a_row_at_the_endpoint_is_answered_by_itself_or_refused(client, rows):
    together, *alone = (client.post("/v1/predict", json={"texts": some}) for some in (rows, *([row] for row in rows)))
    assert together.status_code == max(one.status_code for one in alone) in (200, 422)
    if together.is_success:
        assert [one["prediction"] for one in together.json()["predictions"]] == [
            one.json()["predictions"][0]["prediction"] for one in alone
        ]


def test_a_body_of_countless_parts_is_refused_unread(client, monkeypatch):
    monkeypatch.setattr(endpoint, "_parse", None)
    assert client.post("/v1/predict", content=b'{"texts": [' + b"{}, " * 3_000_000 + b"{}]}").status_code == 413


@pytest.mark.parametrize("metric", ["exact_match", "token_f1", "rouge_l"])
def test_different_numbers_differ_and_any_script_counts(metric):
    assert [measure(metric, ["125"], [[other]]) for other in ("-125", "1.25", "12,5", "125.")] == [0, 0, 0, 100]
    assert measure(metric, ["«Paris»"], [["Paris"]]) == 100
    assert metric == "exact_match" or measure(metric, ["包裹明天上午送到"], [["包裹明天上午送到了"]]) > 90


def test_numbers_come_back_as_typed(run, cli):
    Path("a.jsonl").write_text('{"text": "good", "price": 1234567890.123456789, "size": 1e3}\n')
    assert '"price": 1234567890.123456789, "size": 1e3' in cli("predict", run, "a.jsonl").stdout


def test_many_options_are_not_each_scored_after_the_list_of_all():
    def tokens(count):
        row = Example("a", tuple(f"film {n}" for n in range(count)))
        return len(prompted("flan").encoder.encode(Inputs("choice", "{text} {options}", 64, (row,)), 0)[0].context)

    assert tokens(500) < tokens(5) < tokens(50)


@pytest.mark.parametrize("body", ["bert", "t5"])
def test_sentence_vectors_are_the_librarys_own(body, model_folder):
    parts = [
        modules.Transformer(model_folder(body), max_seq_length=40),
        modules.Pooling(16, "mean", include_prompt=False),
        modules.Dense(16, 16, activation_function=torch.nn.GELU(), use_residual=True),
    ]
    (theirs := SentenceTransformer(modules=parts, prompts={"query": "the film "}, device="cpu")).save("encoder")
    ours, texts = SentenceEncoder("encoder", "cpu"), ["good", "the meal was very bad"]
    expected = theirs.encode(texts, prompt_name="query", normalize_embeddings=True)
    np.testing.assert_allclose(ours.embed(texts), expected, atol=1e-5)
    asking = ours.embed([f"the{' film' * 200} {end}" for end in ("yes", "no")])
    assert abs(asking[0] - asking[1]).max() > 1e-3


def test_labels_that_scikit_learn_encoded_are_said_to_be_so(model):
    texts, labels = zip(*(row.values() for row in tiny.reviews(12)), strict=True)
    classifier = bbt_ipt.Classifier(method="readout", model=model, label_words={"good": "great", "bad": "awful"})
    with pytest.raises(bbt_ipt.BbtIptError, match=r"scikit-learn .* \{0: 'awful', 1: 'great'\}"):
        cross_val_predict(classifier, texts, labels, cv=2, method="predict_proba")


def test_dates_as_labels_are_scored(model):
    texts = [row["text"] for row in tiny.reviews(12)]
    dates = np.array([datetime.datetime(2020, 1, 1 + n % 2) for n in range(12)], "datetime64[ns]")
    assert bbt_ipt.Classifier(method="readout", model=model).fit(texts, dates).score(texts, dates) > 0.5


def test_advice_is_in_keywords_in_python_and_in_flags_on_the_command_line(task, run, cli):
    with pytest.raises(bbt_ipt.BbtIptError, match=r"Add resume=True to go on with it, or choose another out="):
        bbt_ipt.tune(task, out=run)
    cli("ist", task, "--out", run, fails="Add --resume to go on with it, or choose another --out.")


def test_a_score_function_that_returns_nothing_gets_one_line(task, subspace):
    with pytest.raises(bbt_ipt.BbtIptError, match="returned None"):
        bbt_ipt.tune(task, subspace=subspace, budget=4, score=lambda predictions, accepted: None)


def test_a_test_file_loses_the_rows_that_are_training_rows():
    rows = tiny.reviews(30)
    assert [row.text for row in load_task(rows[:20], test=rows[15:]).test] == [row["text"] for row in rows[20:]]


@pytest.mark.parametrize(("named", "tested"), [(30, 6), (8, 8)])
def test_a_test_file_of_nothing_but_training_rows_tests_none_that_is_trained_on(named, tested):
    task = load_task(tiny.reviews(30), test=tiny.reviews(named))
    assert (len(task.pool), len(task.test)) == (30 - tested, tested)
    assert not set(task.test) & set(task.pool)


def test_a_streamed_dataset_with_a_test_split_is_read():
    rows = tiny.reviews(30)
    parts = {name: datasets.Dataset.from_list(own) for name, own in (("train", rows[:20]), ("test", rows[20:]))}
    task = load_task(datasets.IterableDatasetDict({name: own.to_iterable_dataset() for name, own in parts.items()}))
    assert [sorted(row.text for row in side) for side in (task.pool, task.test)] == [
        sorted(own["text"]) for own in parts.values()
    ]


@pytest.mark.parametrize(
    ("row", "options", "limit"),
    [
        ({"messages": [{"role": role, "content": "a"} for role in ("user", "assistant") * 5000]}, {}, "200"),
        ({"input": "a", "output": "0", "options": list(map(str, range(50_000)))}, {}, "500"),
        ({"prompt": "a", "completion": "b"}, {"max_new_tokens": 10**6}, "4,096"),
    ],
    ids=["turns", "options", "answer length"],
)
def test_past_a_limit_the_refusal_is_quick_and_small(row, options, limit):
    path, began = tiny.write_jsonl(Path("rows.jsonl"), [row] * 4), time.process_time()
    with PeakMemory() as memory, pytest.raises(bbt_ipt.BbtIptError, match=limit):
        before = memory.megabytes()
        bbt_ipt.tune(path, model="no/such-model", **options)
    assert time.process_time() - began < 1
    assert memory.megabytes() - before < 100


@pytest.mark.parametrize("grown", ["rows", "options", "answer"])
@pytest.mark.parametrize("name", ["flan", "llama-chat"])
@torch.no_grad()
def test_ten_times_the_size_is_about_ten_times_the_work(name, grown):
    def tokens(times):
        size = {"rows": 3, "options": 50, "answer": 8} | {grown: times * {"rows": 3, "options": 50, "answer": 8}[grown]}
        answers = ("film " * size["answer"],) if grown == "answer" else tuple(map(str, range(size["options"])))
        rows = tuple(Example(f"the trip {n}", answers) for n in range(size["rows"]))
        model, seen = prompted(name), []
        with hooked(model.places, lambda name, x, output: seen.append(x.shape[:-1].numel())):
            kind = "generation" if grown == "answer" else "choice"
            model.log_probs(Prompts.none(16), Inputs(kind, "{text} {options}", 64, rows))
        return sum(seen)

    assert tokens(10) <= 11 * tokens(1)
