"""Ctrl-C at the worst moments."""

import logging
import signal
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from bbt_ipt.core.quiet import quietly
from bbt_ipt.optimizers.protocol import Problem, make_optimizer


@contextmanager
def pressed_in(function, call=1):
    """Presses Ctrl-C at that call which the function makes, and expects it to come out."""
    calls = []

    def watch(frame, event, _):
        caller = frame.f_back if event == "call" else frame
        if event in ("call", "c_call") and caller.f_code.co_name == function:
            calls.append(event)
            if len(calls) == call:
                signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(watch)
            yield
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, before)


def test_it_leaves_logging_free_for_other_threads():
    """`setLevel` takes a lock that no `finally` gives back. A cluster's thread would wait for it, and never close."""
    level = logging.getLogger("transformers").level
    with pressed_in("_clear_cache", call=3), quietly():
        pass
    other = threading.Thread(target=logging.getLogger, args=["other"], daemon=True)
    other.start()
    other.join(5)
    assert not other.is_alive()
    assert logging.getLogger("transformers").level == level


@pytest.mark.parametrize("name", ["cma", "ng:CMA", "ng:DiagonalCMA"])
def test_it_is_not_lost_in_pycma(name):
    """Its `is_one` catches every exception."""
    problem = Problem(optimizer=name, start=np.zeros(4), budget=100, seed=0)
    make_optimizer(problem)  # the imports are slow while they are watched
    with pressed_in("is_one"):
        make_optimizer(problem).ask()
