"""A sweep's arguments, from a small TOML file."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.tasks.toml import ReadingKeys, Text, TomlTable, read_toml
from bbt_ipt.tuning.methods import setting_fields

_PATH_KEYS = ("suite", "split", "test", "subspace", "model", "probe_model")
_Switch = Annotated[bool | None, Field(description="true or false")]


class _Variant(TomlTable):
    """A method's own settings. They are checked when its cells are planned."""

    model_config = ConfigDict(extra="allow")


class _SweepFile(ReadingKeys):
    """Its other keys are settings of the runs."""

    model_config = ConfigDict(extra="allow")

    tasks: Annotated[list[str], Field(description="a list in brackets")] = []
    methods: Annotated[list[str] | dict[str, Any], Field(description="a list or a table")] = []
    seeds: Annotated[list[int], Field(description="a list in brackets")] = []
    suite: Text = None
    split: Text = None
    side: Text = None
    test: Text = None
    out: Text = None
    keep_weights: _Switch = None
    model: Text = None
    device: Text = None
    dtype: Text = None
    quantize: Text = None
    revision: Text = None
    device_map: Text = None
    backend: Text = None
    workers: Annotated[int | None, Field(description="a whole number")] = None


def read_sweep_file(path: Path) -> dict[str, Any]:
    """Paths in it count from its own folder. A suite's manifest stands for a sweep of that suite."""
    table = read_toml(path)
    if isinstance(table.get("tasks"), dict):
        return {"suite": path}
    written = _SweepFile.read(table, str(path))
    unknown = sorted(set(written.model_extra or ()) - (set(setting_fields()) - {"seed", "method"}))
    if unknown:
        raise BbtIptError(f"{path} has {listed(unknown)}. A sweep file takes the flags of `bbt-ipt sweep`.")
    arguments = written.given()

    def located(name: object) -> str:
        return str(path.parent / str(name)) if (path.parent / str(name)).exists() else str(name)

    variants = {}
    methods = arguments.get("methods")
    if isinstance(methods, dict):
        variants = {
            name: _Variant.read(written, f"{path}, [methods.{name}]").given() for name, written in methods.items()
        }
        arguments["methods"] = variants
    for table in (arguments, *variants.values()):
        table |= {key: located(table[key]) for key in _PATH_KEYS if key in table}
    if "tasks" in arguments and "suite" not in arguments:
        arguments["tasks"] = [located(task) for task in arguments["tasks"]]
    rewards = arguments.get("reward")
    if rewards:
        named = (str(reward).partition(".py:") for reward in (rewards if isinstance(rewards, list) else [rewards]))
        arguments["reward"] = [
            f"{located(file + '.py')}:{function}" if function else file for file, _, function in named
        ]
    if "out" in arguments:
        arguments["out"] = path.parent / str(arguments["out"])
    return arguments


def with_flags(arguments: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Flags win. A method that they pick keeps the file's settings, and brings the one that it starts from."""
    variants = arguments.get("methods")
    if not isinstance(variants, dict) or "methods" not in flags:
        return arguments | flags
    picked = {name: variants.get(name, {}) for name in flags["methods"]}
    starts = {
        name: variant for name, variant in variants.items() if any(name == p.get("init") for p in picked.values())
    }
    return arguments | flags | {"methods": starts | picked}
