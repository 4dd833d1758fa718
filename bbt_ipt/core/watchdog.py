"""Ends the command if a user's function is stuck where no exception can reach it, or swallows every one.

Only a process of our own may be ended so. The work so far is on disk, and `--resume` goes on from it.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO

from bbt_ipt.core.markup import one_line

_WATCHING = """
import os, select, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
orders = os.fdopen(0, "rb", buffering=0)
while order := orders.readline():
    seconds, message = order.split(b" ", 1)
    if not select.select([orders], [], [], float(seconds))[0]:
        os.write(2, b"Error: " + message)
        os.kill(int(sys.argv[1]), signal.SIGKILL)
    orders.readline()
"""
_own_processes: set[int] = set()


def allow_in_this_process() -> None:
    if os.name == "posix":
        _own_processes.add(os.getpid())


@cache
def _orders() -> IO[bytes]:
    """The watchdog is a process, since no thread runs while a stuck function holds Python's lock."""
    command = [sys.executable, "-I", "-S", "-c", _WATCHING, str(os.getpid())]
    watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
    assert watchdog.stdin
    return watchdog.stdin


@contextmanager
def watched(seconds: float, last_words: str) -> Iterator[None]:
    if os.getpid() not in _own_processes:
        yield
        return
    _orders().write(f"{seconds} {one_line(last_words)}\n".encode(errors="replace"))
    try:
        yield
    finally:
        _orders().write(b"\n")
