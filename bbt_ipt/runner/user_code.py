"""Tells one of the user's own functions or optimizers from another, so that a resumed run can't mix them."""

from functools import partial
from types import CodeType, FunctionType, MethodType

from bbt_ipt.core import files

_PLAIN = (bool, int, float, str, type(None))
_DEEPEST = 3


def digest_of_code(*things: object) -> str | None:
    return files.digest(_marks(things)) if any(thing is not None for thing in things) else None


def _marks(thing: object, depth: int = 0) -> object:
    """Code and plain constants. Lists and dicts are left out, as a callback's log is no other callback."""
    if isinstance(thing, _PLAIN):
        return repr(thing)
    parts: tuple = ()
    if isinstance(thing, tuple):
        parts = thing
    elif isinstance(thing, CodeType):
        parts = (thing.co_code.hex(), *thing.co_names, *thing.co_consts)
    elif isinstance(thing, FunctionType):
        parts = (thing.__code__, thing.__defaults__, *(cell.cell_contents for cell in thing.__closure__ or ()))
    elif isinstance(thing, MethodType):
        parts = (thing.__func__,)
    elif isinstance(thing, partial):
        parts = (thing.func, *thing.args, *thing.keywords.values())
    name = getattr(thing, "__qualname__", type(thing).__qualname__)
    return [name, *(_marks(part, depth + 1) for part in parts if depth < _DEEPEST)]
