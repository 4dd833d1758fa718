"""The one error that users are meant to see."""

from collections.abc import Iterable

from bbt_ipt.core.wording import as_read


class BbtIptError(Exception):
    """Something the user can fix. The message is one line that names the cause and the fix."""

    def __str__(self) -> str:
        return as_read(super().__str__())


class UnusableTask(BbtIptError):
    """The task is well formed, but this model cannot work on it."""


class Busy(BbtIptError):
    """Another process is writing to the folder."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


def hub_advice(error: BaseException | None) -> str | None:
    """The fix, if a gate or the network is behind the error."""
    while error:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if "GatedRepoError" in kinds:
            return "It is gated: accept its terms on its hub page, and log in with `hf auth login`."
        if kinds & {"TransportError", "ConnectionError", "LocalEntryNotFoundError"}:
            return "Check the network and try again, or give a folder."
        error = error.__cause__
    return None


def listed(values: Iterable[object], most: int = 8) -> str:
    shown = [repr(value if len(str(value)) <= 40 else f"{str(value)[:40]}...") for value in values]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more
