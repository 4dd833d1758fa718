"""Reads the TOML files that users write: task.toml, manifests and sweeps."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bbt_ipt.errors import BbtIptError, first_line

_TEXT_KEYS = (
    "kind", "metric", "category", "test", "label_column", "encoding", "suite", "split", "side", "out", "model",
    "device", "backend", "subspace", "template", "method", "init", "probe_model",
)  # fmt: skip
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(_TEXT_KEYS, (str, "a text in quotes")),
    **dict.fromkeys(("labels", "seeds"), (list, "a list in brackets")),
    **dict.fromkeys(("tasks", "methods"), (list | dict, "a list or a table")),
    **dict.fromkeys(("calibrate", "keep_weights"), (bool, "true or false")),
    "text_columns": (list | str, "a list of names"),
    "label_words": (dict, 'a table, as in { 0 = "bad", 1 = "good" }'),
    "workers": (int, "a whole number"),
}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return checked(tomllib.loads(path.read_text(encoding="utf-8-sig")), str(path))
    except (OSError, ValueError) as error:
        raise BbtIptError(f"Cannot read {path} as TOML ({first_line(error)}).") from error


def checked(table: Any, where: str) -> dict[str, Any]:
    """A key means the same in every file, and may be written with dashes as its flag is."""
    if not isinstance(table, Mapping):
        raise BbtIptError(f"{where} must be a table of its own, with its name in brackets.")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for key, value in values.items():
        if key in _TYPES and not isinstance(value, _TYPES[key][0]):
            raise BbtIptError(f"{where}: {key} must be {_TYPES[key][1]}.")
    return values
