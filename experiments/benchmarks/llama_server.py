"""Starts llama-server on 127.0.0.1, for the benchmarks and the tests."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
import torch


@contextmanager
def serving(*arguments: object, port: int | None = None) -> Iterator[str]:
    """Yields its host and port."""
    if port is None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
    command = ["llama-server", *arguments, "--host", "127.0.0.1", "--port", port, "-t", torch.get_num_threads()]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(port):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server ended with status {process.returncode}.")
                time.sleep(0.05)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def _is_ready(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False
