"""A sweep's arguments, from a small TOML file."""

from pathlib import Path
from typing import Any

from bbt_ipt.api import Tuning
from bbt_ipt.errors import BbtIptError, listed
from bbt_ipt.tasks.sources import read_toml

_OWN_KEYS = {"tasks", "methods", "seeds", "suite", "split", "side", "out", "keep_weights"}
_PATH_KEYS = ("suite", "split", "subspace", "model", "probe_model")


def read_sweep_file(path: Path) -> dict[str, Any] | None:
    """None if the file is a suite's manifest. Paths in it count from its own folder."""
    arguments = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    if isinstance(arguments.get("tasks"), dict):
        return None
    known = _OWN_KEYS | set(Tuning.__annotations__) - {"seed", "tokenizer"}
    if unknown := sorted(set(arguments) - known):
        raise BbtIptError(f"{path} has {listed(unknown)}. A sweep file takes the flags of `bbt-ipt sweep`.")
    for key, kinds in (("tasks", list), ("seeds", list), ("methods", (list, dict))):
        if not isinstance(arguments.get(key, []), kinds):
            raise BbtIptError(f"{path}: {key} must be a list, as in {key} = [...].")

    def located(name: Any) -> str:
        return str(path.parent / str(name)) if (path.parent / str(name)).exists() else str(name)

    methods = arguments.get("methods")
    variants = list(methods.values()) if isinstance(methods, dict) else []
    if not all(isinstance(variant, dict) for variant in variants):
        raise BbtIptError(f"{path}: give each method a table of its own, as in [methods.cma].")
    for table in (arguments, *variants):
        table |= {key: located(table[key]) for key in _PATH_KEYS if key in table}
    if "tasks" in arguments and "suite" not in arguments:
        arguments["tasks"] = [located(task) for task in arguments["tasks"]]
    if "out" in arguments:
        arguments["out"] = path.parent / str(arguments["out"])
    return arguments
