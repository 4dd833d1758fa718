"""Measures what a search spends outside the model: bookkeeping, HTTP, and a Dask cluster. All on 127.0.0.1."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

import bbt_ipt
from bbt_ipt.backends.cluster import Cluster, ClusterBackend
from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.http import HttpBackend
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.records import Decoding, Generated, Inputs
from bbt_ipt.core.run_settings import SearchSettings
from bbt_ipt.core.settings import DEFAULT_MODEL, Loading
from bbt_ipt.models.loading import load_model
from bbt_ipt.runner.execution import execute
from bbt_ipt.runner.planning import make_plan
from bbt_ipt.tasks.loading import load_task
from experiments.benchmarks import workload


@contextmanager
def running_server(model: str, *flags: str, port: int = 0) -> Iterator[tuple[str, subprocess.Popen]]:
    command = [sys.executable, "-m", "bbt_ipt_cli", "serve", "--model", model, "--port", str(port), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            found = next(filter(None, (re.search(r"Serving .* at (\S+)", line) for line in process.stderr)), None)
            if found is None:
                raise RuntimeError("The server did not start.")
            yield found[1], process
        finally:
            process.kill()


class _Timed(Backend):
    """Adds up the model's own time: that of each call here, or what the server says."""

    def __init__(self, inner: Backend) -> None:
        self._inner = inner
        self.info = inner.info
        self.seconds = 0.0

    def log_probs(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        began = time.perf_counter()
        scores = self._inner.log_probs(candidates, inputs)
        self.seconds = getattr(self._inner, "model_seconds", self.seconds + time.perf_counter() - began)
        return scores

    def generate(self, candidates: Adaptation, inputs: Inputs, decoding: Decoding) -> list[list[Generated]]:
        return self._inner.generate(candidates, inputs, decoding)

    def traffic(self) -> dict[str, int]:
        return self._inner.traffic()


def outside_model(task: str, model: str, optimizer: str, budget: int, url: str | None) -> dict[str, float]:
    """The share of a real search, with its journal, that is not the model's own time.

    The model's time is taken inside each call, so the machine's drift between runs does not enter.
    There is no readout, whose sentence encoder would count as time outside the model.
    """
    timed = _Timed(HttpBackend(url) if url else LocalBackend(load_model(model)))
    with tempfile.TemporaryDirectory() as scratch, Compute(model) as compute:
        compute._backends[model] = timed
        job = make_plan(
            load_task(task),
            SearchSettings(method=optimizer, budget=budget, readout=False, tune="prompt"),
            compute.placement,
        )
        record = execute(job, compute, Path(scratch)).document
    cost = record["cost"]
    return {
        "share_outside_model": 1 - timed.seconds / cost["seconds"],
        "test_score": record["test_score"],
        **cost,
    }


def many_clients(url: str, local: LocalBackend, prompts: Prompts, inputs: Inputs, clients: int) -> dict[str, float]:
    def ask(number: int) -> np.ndarray:
        with closing(HttpBackend(url)) as backend:
            return backend.log_probs(prompts[number], inputs)[0]

    with ThreadPoolExecutor(clients) as pool:
        answers = np.array(list(pool.map(ask, range(clients))))
    return {
        "clients": clients,
        "largest_difference": float(np.abs(answers - local.log_probs(Prompts(prompts.values[:clients]), inputs)).max()),
    }


def cluster_scaling(model: str, prompts: Prompts, inputs: Inputs, repeats: int) -> dict[str, float]:
    with closing(Cluster(None, 2, Loading("cpu", "float32"))) as cluster:
        cluster.client.run(torch.set_num_threads, 1)
        both = ClusterBackend(cluster, model)
        one = ClusterBackend(cluster, model, parts=1)
        both.log_probs(Prompts(prompts.values[:2]), inputs)
        cases = {"one": partial(one.log_probs, prompts, inputs), "two": partial(both.log_probs, prompts, inputs)}
        seconds = workload.median_seconds(cases, repeats)

        def round_trip(tasks: int) -> None:
            list(cluster.spread(_size, [(prompts.values[:1].numpy(), inputs)] * tasks, pinned=True))

        trips = workload.median_seconds({str(tasks): partial(round_trip, tasks) for tasks in (2, 8, 64)}, 5)
    return {
        "one_worker_seconds": seconds["one"],
        "two_workers_seconds": seconds["two"],
        "speedup": seconds["one"] / seconds["two"],
        **{f"seconds_for_{tasks}_empty_tasks": own for tasks, own in trips.items()},
    }


def _size(how: Loading, prompts: np.ndarray, inputs: Inputs) -> int:
    return len(prompts) * len(inputs)


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--task", default=workload.default_tasks()[0], help="By default the gym's rotten_tomatoes.")
@click.option("--budget", default=50, show_default=True)
@click.option("--repeats", default=3, show_default=True, help="For the cluster; the median is reported.")
@click.option("--only", type=click.Choice(["searches", "cluster"]))
def main(model: str, task: str, budget: int, repeats: int, only: str | None) -> None:
    loaded = load_model(model, Loading("cpu"))
    prompts = workload.benchmark_prompts(loaded, 20, 20)
    inputs = workload.benchmark_inputs(task, loaded.info, 32)
    results: dict[str, Any] = {"model": model, "hardware": workload.hardware(loaded.device)}
    if only != "cluster":
        for optimizer in ("surrogate", "cma"):  # so that no import is timed
            bbt_ipt.tune(model=loaded.model, tune="prompt", optimizer=optimizer, budget=2, shots=1)
        results["local"] = {name: outside_model(task, model, name, budget, None) for name in ("surrogate", "cma")}
        with running_server(model) as (url, _):
            results["http"] = outside_model(task, model, "cma", budget, url)
            results["concurrent"] = many_clients(url, LocalBackend(loaded), prompts, inputs, clients=8)
    if only != "searches":
        results["cluster"] = cluster_scaling(model, prompts, inputs, repeats)
    click.echo(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
