"""Tells one version of a user's reward from another, so that a finished run is never passed off as a mended one's."""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from bbt_ipt.core import files

_PLAIN = (str, bytes, int, float, tuple, frozenset, type(None))
_MOST_DEPTH = 4


def digest_of_file(path: Path) -> str:
    """With the modules beside it that have been imported."""
    places = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    beside = {Path(place) for place in places if isinstance(place, str) and Path(place).parent == path.resolve().parent}
    source = path.read_bytes()
    named = sorted(module for module in beside if module.stem.encode() in source and module.is_file())
    return files.digest([content.hex() for content in (source, *map(Path.read_bytes, named))])


def digest_of_function(function: Any) -> str:
    """Of its code, and of the constants and the functions of its own module that it uses."""
    return files.digest(list(_parts(function, _MOST_DEPTH)))


def _parts(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from _parts(part, depth)
    elif isinstance(value, CodeType):
        yield repr(value.co_names)
        for constant in value.co_consts:
            yield from _parts(constant, depth)
        yield value.co_code.hex()
    elif isinstance(value, tuple | frozenset):  # a set's order changes from one process to the next
        inner = [part for item in value for part in _parts(item, depth)]
        yield from sorted(inner) if isinstance(value, frozenset) else inner
    elif isinstance(value, _PLAIN):
        yield repr(value)
    elif inspect.isfunction(value) and depth:
        used = inspect.getclosurevars(value)
        for part in (value.__code__, value.__defaults__, *used.nonlocals.values(), *used.globals.values()):
            if not inspect.isfunction(part) or part.__module__ == value.__module__:
                yield from _parts(part, depth - 1)
    elif callable(value) and depth:
        yield from _parts(getattr(value, "__func__", type(value).__call__), depth - 1)
