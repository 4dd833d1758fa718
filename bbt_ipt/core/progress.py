"""Notices and progress. The library only announces them; showing them is the caller's choice."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

from bbt_ipt.core.wording import as_read

log = logging.getLogger("bbt_ipt")
"""It has no handler, so a program that sets up no logging sees the warnings, and nothing else."""


def _reworded(notice: logging.LogRecord) -> bool:
    notice.msg = as_read(notice.getMessage())
    notice.args = ()
    return True


log.addFilter(_reworded)

Step = TypeVar("Step")
Update = Callable[[float, str], None]
"""Takes the work done so far and a short status."""

Display = Callable[[str, float | None, bool, float], AbstractContextManager[Update]]


@contextmanager
def _silent(description: str, total: float | None, is_minor: bool, seconds: float) -> Iterator[Update]:
    yield lambda done, status: None


_display: ContextVar[Display] = ContextVar("display", default=_silent)


def track(
    description: str, total: float | None = None, is_minor: bool = False, seconds: float = 0.0
) -> AbstractContextManager[Update]:
    """A minor stage is one step of another, and is shown only if it takes a while.

    `seconds` is an estimate, for a stage that can't count its work.
    """
    return _display.get()(description, total, is_minor, seconds)


def tracked(description: str, steps: Sequence[Step]) -> Iterator[Step]:
    """The steps of a minor stage."""
    with track(description, len(steps), is_minor=True) as update:
        for done, step in enumerate(steps, 1):
            yield step
            update(done, "")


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


def in_short(seconds: float, memory_mb: float | None, own_memory_mb: float | None) -> str:
    """An estimate."""
    said = f"Estimated time: {in_words(seconds)}."
    if not (memory_mb and own_memory_mb):
        return said
    mapped = (memory_mb - own_memory_mb) / 1000
    return f"{said} Estimated memory: {own_memory_mb / 1000:.1f} GB, besides {mapped:.1f} GB that is mapped from disk."


def unused_rows(count: int) -> str:
    return f"{count:,} rows go unused. --shots all uses every row."
