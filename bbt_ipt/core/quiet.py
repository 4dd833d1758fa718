"""Keeps `transformers` and the hub client from printing, for the length of one call."""

import io
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from functools import cache, partial

import numpy as np
import torch
from huggingface_hub import constants
from huggingface_hub import utils as hub

from bbt_ipt.core.interrupts import undisturbed


class SharedChange:
    """A change to the whole process. The first thread in makes it, and the last one out undoes it."""

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self._change = change
        self._undo = ExitStack()
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextmanager
def _silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _without_printing() -> Iterator[None]:
    from transformers.utils import logging as transformers_logging

    with ExitStack() as undo, _silenced("transformers"), _silenced("huggingface_hub"), _silenced("bitsandbytes"):
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        hook = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        undo.callback(transformers_logging.set_tqdm_hook, hook)
        if not hub.are_progress_bars_disabled():
            undo.callback(hub.enable_progress_bars)
            hub.disable_progress_bars()
        yield


@contextmanager
def _without_telemetry() -> Iterator[None]:
    before = constants.HF_HUB_DISABLE_TELEMETRY
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before


_QUIET = SharedChange(_without_printing)
_UNREPORTED = SharedChange(_without_telemetry)
_quiet_logger = cache(lambda name: SharedChange(partial(_silenced, name)))


@contextmanager
def quietly(*other_loggers: str) -> Iterator[None]:
    """Ctrl-C waits while a logger's level is set. It would leave a lock held there, and hang every thread that logs."""
    undo = ExitStack()
    try:
        with undisturbed():
            for change in (_QUIET, *map(_quiet_logger, other_loggers)):
                undo.enter_context(change)
        yield
    finally:
        with undisturbed():
            undo.close()


@contextmanager
def contained(*loggers: str) -> Iterator[None]:
    """For another library's trainer, which prints, reports its use to the hub, and seeds every global generator."""
    of_python = random.getstate()
    of_numpy = np.random.get_state()
    try:
        with quietly(*loggers), _UNREPORTED, torch.random.fork_rng(), redirect_stdout(io.StringIO()):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
