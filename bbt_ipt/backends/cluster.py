"""Forward passes and whole jobs on a Dask cluster. Results come back to the client: no disk is shared."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import psutil
import torch

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.backends.patience import patience
from bbt_ipt.backends.protocol import Backend, Host, Reading
from bbt_ipt.backends.wire import join_answers, join_readings, join_rows
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.interrupts import deaf_children, undisturbed
from bbt_ipt.core.measuring import Measurement
from bbt_ipt.core.progress import track
from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.records import Decoding, Generated, Inputs, ModelInfo, Spelling
from bbt_ipt.core.settings import Loading
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.loading import load_model, model_name

try:
    import dask
    import distributed
except ModuleNotFoundError as error:
    raise BbtIptError("A cluster needs Dask. Install the cluster extra: pip install '.[cluster]'.") from error

_LOOPBACK = "127.0.0.1"
_LEAST_PROMPTS_TO_SPLIT_UNEVENLY = 8

# These two live in each worker's process.
_worker_models: dict[Loading, dict[str, FrozenModel]] = {}
_worker_lock = threading.Lock()


def worker_models(how: Loading) -> dict[str, FrozenModel]:
    return _worker_models.setdefault(how, {})


def device_for(worker_name: object, device: str, gpus: int) -> str:
    """Numbered workers, as a local cluster's are, take the GPUs in turn."""
    if device in ("auto", "cuda") and gpus and str(worker_name).isdigit():
        return f"cuda:{int(str(worker_name)) % gpus}"
    return device


def _on_worker(job: Callable[..., Any], how: Loading, arguments: tuple) -> Any:
    with _worker_lock:  # a worker with several threads still has one model
        if not how.device_map:
            how = how._replace(device=device_for(distributed.get_worker().name, how.device, torch.cuda.device_count()))
        try:
            return job(how, *arguments)
        except BbtIptError as error:
            return error  # raised again by the client, without Dask logging a traceback


def _call_backend(how: Loading, name: str, method: str, *arguments: object) -> Any:
    models = worker_models(how)
    if name not in models:
        models[name] = load_model(name, how)
    backend = LocalBackend(models[name])
    return getattr(backend, method)(*arguments) if arguments else getattr(backend, method)


def _portable(candidates: Adaptation) -> Adaptation:
    return candidates.with_values(candidates.values.detach()).to("cpu")


def _set_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value


class Cluster:
    """Ctrl-C is held back inside Dask. It can leave a lock held there, and closing would then wait for ever."""

    def __init__(self, address: str | None, workers: int | None, how: Loading) -> None:
        self._how = how
        with ExitStack() as stack, track("Waiting for workers"), quietly("distributed"):
            target = self._start(stack, workers) if workers else str(address).replace("dask://", "tcp://", 1)
            try:
                client = distributed.Client(target, set_as_default=False, timeout=min(10, patience()))
                self.client = stack.enter_context(client)
                self.client.wait_for_workers(workers or 1, timeout=patience())
            except (OSError, ValueError) as error:
                raise BbtIptError(
                    f"No Dask scheduler with a worker at {address or _LOOPBACK} ({first_line(error)}). Start both."
                ) from error
            self._stack = stack.pop_all()

    @staticmethod
    def _start(stack: ExitStack, workers: int) -> Any:
        cores = min(psutil.cpu_count(logical=False) or 1, dask.system.CPU_COUNT)
        threads = str(max(1, cores // workers))
        # Dask's own values would leave each worker one thread, and make malloc hand back every tensor.
        environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        for name in (*environment, "PYTHONHASHSEED"):  # Dask writes these into this process's environment too
            stack.callback(_set_variable, name, os.environ.get(name))
        with dask.config.set({"distributed.nanny.pre-spawn-environ": environment}), deaf_children():
            # Left to itself, Dask puts its HTTP ports on every interface.
            cluster = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host=_LOOPBACK,
                dashboard_address=f"{_LOOPBACK}:0",
                worker_dashboard_address=f"{_LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            )
        return stack.enter_context(cluster)

    def workers(self) -> list[str]:
        with undisturbed():
            return sorted(self.client.nthreads())

    def spread(
        self, job: Callable[..., Any], arguments: Sequence[tuple], pinned: bool = False
    ) -> Iterator[tuple[int, Any]]:
        """Yields (number, job(how, *arguments[number])) as they finish. Dask repeats lost work."""
        try:
            pending = {}
            with undisturbed():
                workers = self.workers() if pinned else []
                for number, given in enumerate(arguments):
                    place = (
                        {"workers": [workers[number % len(workers)]], "allow_other_workers": True} if workers else {}
                    )
                    pending[self.client.submit(_Sealed(job, self._how, given), pure=False, **place)] = number
            while pending:
                for future in self._finished(list(pending)):
                    with undisturbed():
                        result = future.result()
                        future.release()
                    if isinstance(result, BbtIptError):
                        raise result
                    yield pending.pop(future), result
        except (OSError, distributed.KilledWorker, distributed.CancelledError) as error:
            raise BbtIptError(f"The cluster failed ({first_line(error)}). Restart it and add --resume.") from error

    def _finished(self, futures: list[Any]) -> Any:
        last_seen = time.monotonic()
        while time.monotonic() < last_seen + patience() + 1:
            try:
                with undisturbed(), self.client.as_current():
                    return distributed.wait(futures, timeout=1, return_when="FIRST_COMPLETED").done
            except TimeoutError:
                last_seen = time.monotonic() if self.workers() else last_seen
        raise BbtIptError("The cluster has no workers left. Start some and add --resume.")

    def close(self) -> None:
        with quietly("distributed"):
            self._stack.close()


class _Sealed:
    """A call that Dask sees as one opaque object; it would walk through lists and tuples of arguments."""

    def __init__(self, *call: Any) -> None:
        self._call = call

    def __call__(self) -> Any:
        return _on_worker(*self._call)


def connect(host: Host, name: str) -> Backend:
    return ClusterBackend(host.cluster(), name)


class ClusterBackend(Backend):
    def __init__(self, cluster: Cluster, name: str, parts: int | None = None) -> None:
        self._cluster = cluster
        self._name = model_name(name)
        # Fixed from the start, so that losing a worker changes neither the batches nor their rounding.
        self._parts = parts or len(cluster.workers())
        with track(f"Loading {name} on {self._parts} workers"):
            infos: list[ModelInfo] = self._gather([("info",)] * self._parts)
        if not all(info.same_weights(infos[0]) for info in infos):
            raise BbtIptError(f"The workers hold different weights under the name {name}. Give all the same copy.")
        self.info = infos[0]

    def log_probs(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        candidates = _portable(candidates)
        parts = self._parts
        if len(candidates) % parts == 0 or len(candidates) >= _LEAST_PROMPTS_TO_SPLIT_UNEVENLY * parts:
            return np.concatenate(self._gather([("log_probs", share, inputs) for share in candidates.split(parts)]))
        shares = self._deal(inputs)
        scores = join_rows(self._gather([("log_probs", candidates, inputs.take(rows)) for rows in shares]))
        return scores[:, np.concatenate(shares).argsort()]

    def generate(self, candidates: Adaptation, inputs: Inputs, decoding: Decoding) -> list[list[Generated]]:
        shares = self._deal(inputs)
        made = self._gather([("generate", _portable(candidates), inputs.take(rows), decoding) for rows in shares])
        order = np.concatenate(shares).argsort()
        return [[answers[place] for place in order] for answers in join_answers(made)]

    def states(self, candidate: Adaptation, inputs: Inputs) -> Reading:
        shares = self._deal(inputs)
        parts = self._gather([("states", _portable(candidate), inputs.take(rows)) for rows in shares])
        return Reading(*(field[np.concatenate(shares).argsort()] for field in join_readings(parts)))

    def survey(self, inputs: Inputs, layers: int | None) -> Arrays:
        return self._gather([("survey", inputs, layers)])[0]

    def token_losses(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        shares = _portable(candidates).split(min(self._parts, len(candidates)))
        return np.concatenate(self._gather([("token_losses", share, inputs) for share in shares]))

    def measure(self, candidate: Adaptation, inputs: Inputs, wanted: Measurement) -> Arrays:
        return self._gather([("measure", _portable(candidate), inputs, wanted)])[0]

    def spell(self, texts: Sequence[str]) -> Spelling:
        return self._gather([("spell", texts)])[0]

    def _deal(self, inputs: Inputs) -> list[np.ndarray]:
        """Row numbers for each worker, dealt by length so that all get about the same work."""
        by_length = np.argsort([len(example.text) for example in inputs.examples], kind="stable")
        return [by_length[first :: self._parts] for first in range(min(self._parts, len(inputs)))]

    def _gather(self, calls: Sequence[tuple]) -> list[Any]:
        results = dict(self._cluster.spread(_call_backend, [(self._name, *call) for call in calls], pinned=True))
        return [results[number] for number in range(len(calls))]
