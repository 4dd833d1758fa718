"""The one error that users are meant to see."""

from collections.abc import Iterable


class BbtIptError(Exception):
    """Something the user can fix. The message is one line that names the cause and the fix."""


class UnusableTask(BbtIptError):
    """The task is well formed, but this model cannot work on it."""


class NotOffered(BbtIptError):
    """The backend works, but has no such call. An older server is one."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


def listed(values: Iterable[object], most: int = 8) -> str:
    shown = [repr(value if len(str(value)) <= 40 else f"{str(value)[:40]}...") for value in values]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more
