"""The versions that a saved result was made with."""

import platform
from importlib import metadata


def versions() -> dict[str, str]:
    packages = ("bbt-ipt", "torch", "transformers", "numpy", "cma", "nevergrad")
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in packages}
