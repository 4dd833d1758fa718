"""Keeps Ctrl-C out of libraries that would lose it, or be left broken by it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def _on_ctrl_c(handler: Any) -> Iterator[None]:
    is_pythons = signal.getsignal(signal.SIGINT) is not None  # a program that embeds Python may have its own handler
    if not is_pythons or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def deaf_children() -> AbstractContextManager[None]:
    """Ctrl-C reaches the whole process group. Processes that are started in here ignore it."""
    return _on_ctrl_c(signal.SIG_IGN)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Ctrl-C acts after the block, which must therefore be short."""
    presses: list[object] = []
    try:
        with _on_ctrl_c(lambda *press: presses.append(press)):
            yield
    finally:
        if presses:
            signal.raise_signal(signal.SIGINT)
