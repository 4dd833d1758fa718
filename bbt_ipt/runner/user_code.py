"""The functions and objects that a user hands to a run."""

from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from bbt_ipt.core import files
from bbt_ipt.measures.metrics import Metric

_PLAIN = (bool, int, float, str, type(None))
_DEEPEST = 3


class UserCode(NamedTuple):
    optimizer: object = None
    metric: Metric | None = None
    """It stands in for the task's metric on train and dev rows."""
    callback: Callable[[dict[str, Any]], object] | None = None

    def digest(self) -> str | None:
        """Tells one optimizer or metric from another, so that a resumed run doesn't mix them by mistake."""
        steering = self.optimizer, self.metric
        return None if all(part is None for part in steering) else files.digest(_marks(steering))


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
