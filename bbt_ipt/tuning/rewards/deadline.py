"""Gives a user's function only so long."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Overdue(BaseException):
    """No `except Exception` in the function can swallow it."""


def within(seconds: float, call: Callable[[], Any]) -> Any:
    """Checkers often set alarms of their own, which work only in the main thread. So the call stays there if it can."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGUSR1"):
        return _in_a_thread(seconds, call)

    def interrupt(*_: object) -> None:
        raise Overdue

    before = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        timer.start()
        return call()
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR1, before)


def _in_a_thread(seconds: float, call: Callable[[], Any]) -> Any:
    result: Future[Any] = Future()

    def work() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)  # one that hangs must not keep the process alive
    thread.start()
    thread.join(seconds)
    if not result.done():
        raise Overdue
    return result.result()
