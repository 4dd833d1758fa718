"""Starts Ollama on 127.0.0.1 with a store of its own, and gives it the Modelfile of an export's card."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

MODEL = "tuned"


@contextmanager
def serving(card: Path) -> Iterator[str]:
    """Yields its host and port. The files that the card names lie beside it."""
    folder = card.parent.resolve()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    own = {"OLLAMA_HOST": address, "OLLAMA_MODELS": str(folder / "ollama"), "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own
    (modelfile,) = re.findall(r"^FROM .*?(?=^~~~)", card.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    (folder / "Modelfile").write_text(modelfile, encoding="utf-8")
    with subprocess.Popen(
        ["ollama", "serve"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while not _is_ready(address):
                if process.poll() is not None:
                    raise RuntimeError(f"Ollama ended with status {process.returncode}.")
                time.sleep(0.05)
            creating = ["ollama", "create", MODEL, "-f", "Modelfile"]
            subprocess.run(creating, cwd=folder, env=environment, check=True, capture_output=True)
            yield address
        finally:
            process.terminate()


def _is_ready(address: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{address}/api/version", trust_env=False).is_success
    return False
