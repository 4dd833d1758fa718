"""A real two-worker Dask cluster on 127.0.0.1."""

import json
import os
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import inputs_for, random_prompts

import bbt_ipt
from bbt_ipt.backends import cluster as clusters
from bbt_ipt.backends.cluster import Cluster, ClusterBackend, device_for
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.records import Decoding
from bbt_ipt.core.settings import Loading
from bbt_ipt.models.loading import load_model
from bbt_ipt.store.subspaces import load_subspace


@pytest.fixture(scope="module")
def cluster():
    environment = dict(os.environ)
    with closing(Cluster(None, 2, Loading("cpu"))) as started:
        yield started
    assert os.environ.get("OMP_NUM_THREADS") == environment.get("OMP_NUM_THREADS")


@pytest.fixture
def address(cluster):
    return cluster.client.scheduler.address.replace("tcp://", "dask://")


def test_it_listens_on_loopback_alone(cluster):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    assert {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize("population", [1, 3, 4])
def test_scores_and_texts_equal_local_ones(cluster, model, population):
    local, remote = load_model(model), ClusterBackend(cluster, model)
    prompts, inputs = random_prompts(local, population), inputs_for(local, "ragged")
    np.testing.assert_allclose(
        remote.log_probs(prompts, inputs), LocalBackend(local).log_probs(prompts, inputs), atol=1e-4
    )
    inputs = inputs_for(local, "reference")
    assert remote.generate(prompts, inputs, Decoding(4)) == local.generate(prompts, inputs, Decoding(4))


def test_whole_jobs_come_back_to_the_client(address, suite, task, model, subspace):
    grid = dict(methods=["cma", "prompt-tuning"], seeds=[0], subspace=subspace, budget=10, steps=2, shots=2)
    small = dict(model=model, dim=2, prompt_steps=2, steps=1, shots=2)
    results = []
    for out, backend in (("here", None), ("there", address)):
        assert not bbt_ipt.sweep([task], out=out, backend=backend, **grid).failed
        codes = load_subspace(
            bbt_ipt.learn_subspace(suite, backend=backend, prompt_dir=f"{out}-prompts", **small)
        ).codes
        losses = [json.loads(path.read_text())["train_loss"] for path in sorted(Path(out).rglob("run.json"))]
        results.append([*losses, *codes.ravel()])
    assert results[0] == pytest.approx(results[1], abs=1e-4)


def test_an_adapter_search_and_its_readout_end_as_the_local_ones(address, task, model):
    options = dict(model=model, tune="adapter", subspace="random", dim=2, budget=16, shots=4)
    local, remote = bbt_ipt.tune(task, **options), bbt_ipt.tune(task, backend=address, **options)
    assert remote.record["z"] == pytest.approx(local.record["z"], abs=1e-3)
    assert remote.record["ladder"] == local.record["ladder"]
    assert local.record["ladder"]["tuned_readout"] is not None


def test_a_workers_error_is_one_line(address, task, cli):
    cli("ist", task, "--backend", address, "--model", Path.cwd(), fails="Cannot load the model")


def test_a_worker_killed_mid_generation_changes_nothing(cluster, address, task, subspace, monkeypatch):
    options = dict(subspace=subspace, optimizer="cma", budget=40, population=8)
    expected = bbt_ipt.tune(task, **options).record
    victim = psutil.Process(next(iter(cluster.client.run(os.getpid).values())))
    score, finished = ClusterBackend.log_probs, Cluster._finished

    def frozen_for_a_generation(backend, prompts, inputs):
        if len(prompts) == 8 and victim.is_running():
            victim.suspend()  # so that its share is certainly unfinished when it dies
        return score(backend, prompts, inputs)

    def killed_while_waiting(self, futures):
        if len(futures) == 1 and victim.is_running() and victim.status() == psutil.STATUS_STOPPED:
            victim.kill()
        return finished(self, futures)

    monkeypatch.setattr(ClusterBackend, "log_probs", frozen_for_a_generation)
    monkeypatch.setattr(Cluster, "_finished", killed_while_waiting)
    record = bbt_ipt.tune(task, backend=address, **options).record
    assert not victim.is_running()
    assert (record["z"], record["test_score"]) == (
        pytest.approx(expected["z"], abs=1e-4),
        expected["test_score"],
    )


def test_workers_starts_a_local_cluster(cluster, task, subspace, cli, monkeypatch):
    asked = []
    monkeypatch.setattr(
        clusters.Cluster,
        "_start",
        lambda self, stack, workers: asked.append(workers) or cluster.client.scheduler.address,
    )
    cluster.client.wait_for_workers(1)
    record = json.loads(cli("ist", task, "--subspace", subspace, "--budget", 3, "--workers", 1, "--json").stdout)
    assert (asked, record["ran_on"]) == ([1], "cluster")


def test_workers_take_the_gpus_in_turn():
    assert [device_for(name, "auto", 2) for name in (0, 1, 2, "tcp://127.0.0.1:1")] == [
        "cuda:0",
        "cuda:1",
        "cuda:0",
        "auto",
    ]
    assert (device_for(1, "cpu", 2), device_for(1, "auto", 0)) == ("cpu", "auto")
