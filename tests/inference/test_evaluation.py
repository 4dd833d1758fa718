"""evaluate, the likeliest labels, and abstaining."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
from helpers import lines
from sklearn.metrics import f1_score, precision_recall_fscore_support

import bbt_ipt
from bbt_ipt.inference.evaluation_page import pictured_labels

ROWS = tiny.reviews(40, ("yes", "no"), seed=7)


def test_the_figures_are_scikit_learns(run, cli):
    data = json.loads(cli("evaluate", run, tiny.write_csv(Path("a.csv"), ROWS), "--json").stdout)
    truth, guesses = [row["label"] for row in ROWS], bbt_ipt.load(run).predict(ROWS)
    assert data["score"] == pytest.approx(100 * f1_score(truth, guesses, average="macro"))
    assert data["interval"][0] < data["score"] < data["interval"][1]
    expected = np.array(precision_recall_fscore_support(truth, guesses)).T * [100, 100, 100, 1]
    np.testing.assert_allclose([list(own.values())[1:] for own in data["labels"]], expected)
    assert sum(pair["rows"] for pair in data["confused"]) == data["wrong"] == sum(map(str.__ne__, truth, guesses))


def test_one_wrong_row_and_one_evaluation_are_singular(task, model, cli):
    printed = cli("baseline", task, "--method", "calibrated", "--model", model, "--out", "plain").stdout
    assert "1 evaluation on" in printed
    rows = [{"text": "the same", "label": label} for label in ("yes", "no")]
    assert "of which 1 is wrong" in cli("evaluate", "plain", tiny.write_csv(Path("a.csv"), rows)).stdout


def test_wrong_rows_come_most_confident_first_and_stay_text(run, cli):
    rows = [{"text": f"=<script>{n}", "label": label} for n in range(4) for label in ("yes", "no", "<b>new")]
    result = cli("evaluate", run, tiny.write_csv(Path("a.csv"), rows), "--errors", "wrong.csv", "--html", "page.html")
    assert "4 rows of a.csv have labels that the run lacks" in result.stderr
    wrong = list(csv.DictReader(Path("wrong.csv").read_text().splitlines()))
    assert len(wrong) == 8
    assert [float(row["confidence"]) for row in wrong] == sorted(
        (float(row["confidence"]) for row in wrong), reverse=True
    )
    assert all("'" + rows[int(row["row"]) - 2]["text"] == row["text"] for row in wrong)
    assert not re.search("<script|<b>|https?:", Path("page.html").read_text())


def test_bad_input_is_refused_before_the_model_runs(run, task, cli):
    Path("bare.csv").write_text("text\ngood\n")
    Path("other.csv").write_text("text,label\ngood,oos\n")
    cli("evaluate", run, "bare.csv", fails="--label-column")
    cli("evaluate", run, "other.csv", fails="knows only 'no', 'yes'")
    cli("evaluate", run, "other.csv", "--errors", "other.csv", fails="would be lost")


@pytest.mark.parametrize("name", ["questions.jsonl", "rewrites.jsonl"])
def test_other_kinds_have_a_score_and_wrong_rows(name, suite, model):
    rows = list(map(json.loads, (suite / name).read_text().splitlines()))
    tuned = bbt_ipt.baseline(rows[:10], test=rows[10:], method="zero-shot", model=model, shots=1)
    evaluation = tuned.evaluate(rows[10:])
    assert (evaluation.score, evaluation.data["labels"]) == (tuned.record["test_score"], [])
    assert evaluation.wrong_rows[0]["text"] in evaluation.html()


def test_of_many_labels_the_picture_shows_the_most_confused_side_by_side():
    labels = [f"label {n}" for n in range(120)]
    confusion = Counter({(labels[n], labels[n + 60]): 1 + 9 * (n % 4 == 0) for n in range(60)})
    shown = pictured_labels(labels, confusion)
    assert len(shown) == 30
    assert all(abs(shown.index(labels[n]) - shown.index(labels[n + 60])) == 1 for n in range(0, 60, 4))


def test_top_k_lists_the_likeliest_labels(run, cli):
    row, empty = lines(cli("predict", run, "--top-k", 5, stdin="the film\n\n"))
    assert row["top"][0] == {"label": row["prediction"], "probability": row["confidence"]}
    assert (len(row["top"]), empty["top"]) == (2, None)


@pytest.mark.parametrize("method", ["readout", "calibrated"])
def test_abstaining_declines_about_that_share_of_ordinary_rows(method, model):
    rows = tiny.reviews(600)
    np.random.default_rng(0).shuffle(rows)
    tuned = bbt_ipt.baseline(rows[:300], method=method, model=model, shots=60)
    confidence = tuned.predict_proba(rows[300:]).max(1)
    for rate in (0, 0.1, 0.5):
        declined = np.array([own is None for own in tuned.predict(rows[300:], abstain=rate)])
        assert declined.mean() == pytest.approx(rate, abs=0.1)
        assert confidence[declined].max(initial=0) < confidence[~declined].min()


def test_what_can_not_abstain_says_why(run, suite, model, cli):
    cli("predict", run, "--abstain", 5, stdin="a\n", fails="such as 0.05")
    cli("predict", run, "--top-k", 0, stdin="a\n", fails="at least 1")
    cli("predict", Path(__file__).parents[1] / "fixtures/run-1", "--abstain", 0.1, stdin="a\n", fails="Tune it again")
