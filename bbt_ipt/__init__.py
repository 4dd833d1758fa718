"""Adapt a frozen language model to a new task with forward passes only.

The names in `__all__` are the whole public interface; submodules may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bbt_ipt.core.errors import BbtIptError

if TYPE_CHECKING:
    from bbt_ipt.api.classifier import Classifier
    from bbt_ipt.api.functions import (
        bake,
        baseline,
        compare,
        estimate,
        evaluate,
        export,
        get_tasks,
        inspect,
        learn_subspace,
        load,
        serve,
        sweep,
        sweep_file,
        tune,
    )
    from bbt_ipt.inference.tuned import Tuned

__all__ = [
    "BbtIptError",
    "Classifier",
    "Tuned",
    "bake",
    "baseline",
    "compare",
    "estimate",
    "evaluate",
    "export",
    "get_tasks",
    "inspect",
    "learn_subspace",
    "load",
    "serve",
    "sweep",
    "sweep_file",
    "tune",
]
_HOMES = {"Tuned": "bbt_ipt.inference.tuned", "Classifier": "bbt_ipt.api.classifier"}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `bbt-ipt --help` should not wait for.
    if name in __all__:
        return getattr(import_module(_HOMES.get(name, "bbt_ipt.api.functions")), name)
    raise AttributeError(f"module 'bbt_ipt' has no attribute {name!r}")
