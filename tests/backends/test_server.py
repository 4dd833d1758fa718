"""A real server process on 127.0.0.1."""

import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import inputs_for, random_prompts

import bbt_ipt
from bbt_ipt.backends import server, serving, wire
from bbt_ipt.backends.http import HttpBackend
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.models import loading
from experiments.benchmarks.backends import running_server

TOKEN = "a-test-token"
TIGHT = ["--max-population", "2", "--max-rows", "3", "--max-body-mb", "0.06"]
FLOAT32 = ["--dtype", "float32"]
REQUEST = {"kind": "classification", "examples": [{"text": "fine", "answers": ["good", "bad"]}]}


@pytest.fixture(scope="module")
def url(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BBT_IPT_TOKEN", TOKEN)
        patch.setenv("OMP_NUM_THREADS", "1")
        with running_server(model, *TIGHT, *FLOAT32) as (address, _):
            yield address


@pytest.fixture(autouse=True)
def token(own_folders, monkeypatch):
    monkeypatch.setenv("BBT_IPT_TOKEN", TOKEN)


@pytest.fixture(scope="module")
def local(model):
    return loading.load_model(model)


def test_eight_clients_at_once_split_their_work_and_get_local_scores(url, local):
    prompts, inputs = random_prompts(local, 8 * 3), inputs_for(local, "ragged")
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda own: HttpBackend(url).log_probs(own, inputs), prompts.split(8)))
    np.testing.assert_allclose(np.concatenate(answers), LocalBackend(local).log_probs(prompts, inputs), atol=1e-4)


@pytest.mark.parametrize("tune", ["prompt", "adapter"])
@pytest.mark.parametrize(
    ("name", "optimizer"),
    [("moods.csv", "surrogate"), ("questions.jsonl", "cma"), ("rewrites.jsonl", "surrogate")],
)
def test_a_remote_search_ends_as_the_local_one(url, suite, subspace, adapters, name, optimizer, tune, monkeypatch):
    options = dict(subspace=subspace if tune == "prompt" else adapters, optimizer=optimizer, budget=16, shots=2)
    here = bbt_ipt.tune(suite / name, **options)
    rows = [{"text": "the film", "options": ["red", "green"]}]
    expected = here.predict(rows)
    monkeypatch.setattr(loading, "load_encoder", None)
    there = bbt_ipt.tune(suite / name, backend=url, out="run", **options).record
    assert there["z"] == pytest.approx(here.record["z"], abs=1e-4)
    assert there["test_score"] == here.record["test_score"]
    assert min(there["cost"][key] for key in ("requests", "bytes_sent", "bytes_received")) > 0
    assert bbt_ipt.load("run", backend=url).predict(rows) == expected
    assert not any(TOKEN.encode() in path.read_bytes() for path in Path("run").iterdir())


def test_a_random_adapter_subspace_takes_its_scale_from_the_server(url, task, model):
    options = dict(tune="adapter", subspace="random", dim=2, budget=16, shots=1)
    there, here = bbt_ipt.tune(task, backend=url, **options).record, bbt_ipt.tune(task, model=model, **options).record
    assert there["train_loss"] == pytest.approx(here["train_loss"], abs=1e-3)


def test_a_server_of_another_release_is_refused(url, task, monkeypatch, cli):
    monkeypatch.setattr(wire, "PROTOCOL", wire.PROTOCOL + 1)
    cli("ist", task, "--backend", url, fails="of another release")


def test_sweeps_and_baselines_use_the_servers_model(url, task, model):
    result = bbt_ipt.sweep(
        [task],
        methods=["calibrated", "cma", "adam"],
        seeds=[0],
        backend=url,
        subspace="random",
        dim=2,
        budget=3,
        shots=2,
    )
    assert [cell.status for cell in result.cells] == ["done", "done", "failed"]
    assert bbt_ipt.compare("runs").data["groups"][0]["model"] == model


def test_the_wrong_model_or_token(url, task, model, cli, monkeypatch):
    cli("ist", task, "--backend", url, "--subspace", "flan-t5-small", fails="was learned for")
    cli("ist", task, "--backend", url, "--model", "some/other", fails="The server holds")
    cli("ist", task, "--backend", url, "--model", Path(model).name[1:], fails="The server holds")
    monkeypatch.setenv("BBT_IPT_TOKEN", "wrong")
    cli("ist", task, "--backend", url, fails="401")


def body(shape=(1, 2, 16), value=0.0, **changes):
    return wire.pack({"prompts": np.full(shape, value)}, REQUEST | changes)


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (pickle.dumps([1]), 400, "safetensors"),
        (b"", 400, "safetensors"),
        (body((1, 2, 15)), 422, "not float32 [K, L, 16]"),
        (body((2, 16)), 422, "not float32 [K, L, 16]"),
        (body(value=np.nan), 422, "NaN"),
        (body(examples=[]), 422, "request.examples"),
        (body(examples=[{"text": "x"}]), 422, "two or more answers"),
        (body(template="{nothing}"), 422, "template"),
        (body(fingerprint="other"), 409, "another model"),
        (body((3, 2, 16)), 413, "population"),
        (body(examples=REQUEST["examples"] * 4), 413, "rows"),
        (body(max_tokens=99999), 413, "max_tokens"),
        (b"x" * 70_000, 413, "body_bytes"),
        (iter([b"x" * 35_000] * 2), 413, "body_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_are_refused_and_the_server_stays_up(url, content, status, cause):
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False) as client:
        reply = client.post("/v1/score", content=content)
        assert (reply.status_code, cause in reply.json()["detail"]) == (status, True)
        assert client.post("/v1/score", content=body()).status_code == 200


def test_it_offers_these_routes_and_only_health_without_the_token(url):
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert set(client.get("/openapi.json").json()["paths"]) == {
            "/v1/health",
            "/v1/model",
            "/v1/score",
            "/v1/generate",
            "/v1/measure",
            "/v1/states",
            "/v1/survey",
            "/v1/spell",
            "/v1/token-losses",
        }
        assert [client.get(path).status_code for path in ("/v1/health", "/docs", "/v1/model")] == [
            200,
            200,
            401,
        ]


def test_a_full_queue_is_answered_at_once(local, monkeypatch):
    backend, entered, leave = LocalBackend(local), threading.Event(), threading.Event()
    monkeypatch.setattr(backend, "log_probs", lambda *a: (entered.set(), leave.wait(20), np.zeros((1, 1, 2)))[-1])
    with (
        TestClient(server.make_app(backend, wire.Limits(queue=1), None)) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        first = pool.submit(client.post, "/v1/score", content=body())
        entered.wait(20)
        assert client.post("/v1/score", content=body()).status_code == 429
        assert client.get("/v1/health").status_code == 200
        leave.set()
        assert first.result().status_code == 200


def test_another_address_needs_a_token(monkeypatch):
    monkeypatch.delenv("BBT_IPT_TOKEN")
    monkeypatch.setattr(serving.socket, "socket", None)  # whatever happens, nothing is bound
    with pytest.raises(BbtIptError, match="Set BBT_IPT_TOKEN"):
        bbt_ipt.serve(host="0.0.0.0")


def test_a_server_that_is_killed(task, model, subspace, cli, monkeypatch):
    """It stays away and the run stops; the resumed run then waits for it to come back."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = ["ist", task, "--subspace", subspace, "--budget", 40, "--shots", 4, "--json", "--resume"]
    expected = json.loads(cli(*command, "--out", "local").stdout)
    score, calls = HttpBackend.log_probs, []
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        url, process = stack.enter_context(running_server(model, *FLOAT32))

        def restart():
            return stack.enter_context(running_server(model, *FLOAT32, port=httpx.URL(url).port))[1]

        def sabotaged(*arguments):
            calls.append(None)
            if len(calls) in (4, 7):
                process.kill()
                process.wait()
            if len(calls) == 7:
                pool.submit(restart)
            return score(*arguments)

        monkeypatch.setattr(HttpBackend, "log_probs", sabotaged)
        monkeypatch.setenv("BBT_IPT_PATIENCE", "0.3")
        cli(*command, "--backend", url, "--out", "remote", fails="--resume")
        process = restart()
        monkeypatch.setenv("BBT_IPT_PATIENCE", "120")
        result = cli(*command, "--backend", url, "--out", "remote")
    assert "Waiting for the server" in result.stderr
    record = json.loads(result.stdout)
    assert (record["z"], record["test_score"]) == (
        pytest.approx(expected["z"], abs=1e-4),
        expected["test_score"],
    )
