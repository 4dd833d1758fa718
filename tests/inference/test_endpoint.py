"""serve --run."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.testclient import TestClient

import bbt_ipt
from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.wire import Limits
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.inference import endpoint
from bbt_ipt.inference.answering import Answerer
from bbt_ipt.store.runs import read_run
from experiments.benchmarks.backends import running_server

TEXTS = ["the film was great", "", "the meal was poor"]


@pytest.fixture
def answerer(run):
    return Answerer(read_run(run), Compute())


def test_a_real_server_answers_as_predict_does_and_only_with_the_token(run, model, monkeypatch):
    monkeypatch.setenv("BBT_IPT_TOKEN", "a-test-token")
    with running_server(model, "--run", str(run)) as (url, _), httpx.Client(base_url=url, trust_env=False) as client:
        assert client.post("/v1/predict", json={"texts": TEXTS}).status_code == 401
        client.headers["Authorization"] = "Bearer a-test-token"
        answers = client.post("/v1/predict", json={"texts": TEXTS}).json()["predictions"]
        assert client.post("/v1/score").status_code == 404
    tuned = bbt_ipt.load(run)
    assert [own["prediction"] for own in answers] == tuned.predict(TEXTS)
    assert answers[0]["confidence"] == pytest.approx(tuned.predict_proba(TEXTS)[0].max(), abs=1e-3)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"not json", 400),
        (b"\xff", 400),
        (b'{"texts": "one"}', 422),
        (b'{"text": ["one"]}', 422),
        (b'{"texts": [7]}', 422),
        (b'{"texts": [["two", "texts"]]}', 422),
        (b'{"texts": ["a"], "abstain": 2}', 422),
        (b'{"texts": ["a", "b", "c"]}', 413),
        (b" " * 2000, 413),
        (b'{"texts": []}', 200),
        (b'{"texts": [null, {"text": "a"}], "top_k": 1, "abstain": 0.5}', 200),
    ],
)
def test_each_request_gets_its_status(answerer, body, status):
    with TestClient(endpoint.make_app(answerer, Limits(rows=2, body_bytes=1024), None)) as client:
        assert client.post("/v1/predict", content=body).status_code == status


def test_requests_that_wait_share_a_pass_and_a_bad_one_fails_alone(answerer, monkeypatch):
    batches, answers, entered = [], answerer.answers, threading.Event()

    def slowly(rows):
        batches.append(len(rows))
        time.sleep(0 if entered.is_set() else (entered.set(), 0.5)[1])
        if any(row.text == "bad" for row in rows):
            raise BbtIptError("That row is no good.")
        return answers(rows)

    texts = [["first"], *([f"the film {n}"] * (n + 1) for n in range(4)), ["bad"]]
    expected = [
        round(next(answers(endpoint.rows_of_objects(own, answerer.record.framing))).confidence, 2) for own in texts
    ]
    monkeypatch.setattr(answerer, "answers", slowly)
    with TestClient(endpoint.make_app(answerer, Limits(), None)) as client, ThreadPoolExecutor(6) as pool:
        sent = [pool.submit(client.post, "/v1/predict", json={"texts": texts[0]})]
        entered.wait(20)
        sent += [pool.submit(client.post, "/v1/predict", json={"texts": own}) for own in texts[1:]]
        *good, bad = (own.result() for own in sent)
    assert (batches[:2], bad.status_code) == ([1, 11], 422)
    assert [own.json()["predictions"][-1]["confidence"] for own in good] == pytest.approx(expected[:-1], abs=0.01)
