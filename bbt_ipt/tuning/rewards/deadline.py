"""Gives a user's function only so long."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any

_SECONDS_BETWEEN_ALARMS = 0.2


class Overdue(BaseException):
    """No `except Exception` in the function can swallow it."""


def within(seconds: float, call: Callable[[], Any]) -> Any:
    """Checkers often set alarms of their own, which work only in the main thread. So the call stays there if it can."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGPROF"):
        return _in_a_thread(seconds, call)
    deadline = time.monotonic() + seconds
    has_ended = threading.Event()
    caller = threading.get_ident()

    def interrupt(*_: object) -> None:
        if time.monotonic() >= deadline and not has_ended.is_set():
            raise Overdue

    def wake_a_sleeper() -> None:
        has_ended.wait(seconds)
        while not has_ended.wait(0):
            signal.pthread_kill(caller, signal.SIGPROF)
            has_ended.wait(_SECONDS_BETWEEN_ALARMS)

    before = signal.signal(signal.SIGPROF, interrupt)
    waker = threading.Thread(target=wake_a_sleeper, daemon=True)
    try:
        waker.start()
        # A regular expression lets no other thread run, but the kernel's own timer reaches it.
        signal.setitimer(signal.ITIMER_PROF, seconds, _SECONDS_BETWEEN_ALARMS)
        return call()
    finally:
        has_ended.set()
        signal.setitimer(signal.ITIMER_PROF, 0)
        waker.join()
        signal.signal(signal.SIGPROF, before)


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


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for all calls, so that a reward can keep a client or a semaphore. A notebook's own is busy with us."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def awaited_within(seconds: float, coroutine: Coroutine) -> Any:
    async def guarded() -> Any:
        try:
            return await coroutine
        except SystemExit as error:  # it would end the loop, and we would wait for nothing
            raise RuntimeError(f"it called exit({error.code})") from error

    result = asyncio.run_coroutine_threadsafe(guarded(), _event_loop(os.getpid()))
    has_ended = threading.Event()
    result.add_done_callback(lambda _: has_ended.set())
    if not has_ended.wait(seconds):
        result.cancel()
        _event_loop.cache_clear()  # the function may be blocking that one for good
        raise Overdue
    return result.result()
