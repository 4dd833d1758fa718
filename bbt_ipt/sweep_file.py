"""A sweep's arguments, from a small TOML file."""

from pathlib import Path
from typing import Any

from bbt_ipt.api import Tuning
from bbt_ipt.errors import BbtIptError, listed
from bbt_ipt.tasks.toml import checked, read_toml

_OWN_KEYS = {"tasks", "methods", "seeds", "suite", "split", "side", "out", "keep_weights"}
_PATH_KEYS = ("suite", "split", "subspace", "model", "probe_model")


def read_sweep_file(path: Path) -> dict[str, Any] | None:
    """None if the file is a suite's manifest. Paths in it count from its own folder."""
    arguments = read_toml(path)
    if isinstance(arguments.get("tasks"), dict):
        return None
    known = _OWN_KEYS | set(Tuning.__annotations__) - {"seed", "tokenizer"}
    if unknown := sorted(set(arguments) - known):
        raise BbtIptError(f"{path} has {listed(unknown)}. A sweep file takes the flags of `bbt-ipt sweep`.")

    def located(name: Any) -> str:
        return str(path.parent / str(name)) if (path.parent / str(name)).exists() else str(name)

    variants = {}
    if isinstance(methods := arguments.get("methods"), dict):
        variants = {name: checked(table, f"{path}, [methods.{name}]") for name, table in methods.items()}
        arguments["methods"] = variants
    for table in (arguments, *variants.values()):
        table |= {key: located(table[key]) for key in _PATH_KEYS if key in table}
    if "tasks" in arguments and "suite" not in arguments:
        arguments["tasks"] = [located(task) for task in arguments["tasks"]]
    if "out" in arguments:
        arguments["out"] = path.parent / str(arguments["out"])
    return arguments


def with_flags(arguments: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Flags win. A method that they pick keeps the file's settings, and brings the one that it starts from."""
    variants = arguments.get("methods")
    if not isinstance(variants, dict) or "methods" not in flags:
        return arguments | flags
    picked = {name: variants.get(name, {}) for name in flags["methods"]}
    starts = {name: own for name, own in variants.items() if any(name == p.get("init") for p in picked.values())}
    return arguments | flags | {"methods": starts | picked}
