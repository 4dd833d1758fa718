"""Notices and progress. The library only announces them; showing them is the caller's choice."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from bbt_ipt.core.wording import as_read

log = logging.getLogger("bbt_ipt")
"""It has no handler, so a program that sets up no logging sees the warnings, and nothing else."""


def _reworded(notice: logging.LogRecord) -> bool:
    notice.msg, notice.args = as_read(notice.getMessage()), ()
    return True


log.addFilter(_reworded)

Update = Callable[[float, str], None]
"""Takes the work done so far and a short status."""

Display = Callable[[str, float | None], AbstractContextManager[Update]]


@contextmanager
def _silent(description: str, total: float | None) -> Iterator[Update]:
    yield lambda done, status: None


_display: ContextVar[Display] = ContextVar("display", default=_silent)


def track(description: str, total: float | None = None) -> AbstractContextManager[Update]:
    return _display.get()(description, total)


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


def unused_rows(count: int) -> str:
    return f"{count:,} rows go unused. --shots all uses every row."
