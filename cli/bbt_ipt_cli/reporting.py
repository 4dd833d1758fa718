"""Notices and progress, on stderr: bars on a terminal, and a line three times a minute where stderr is a file."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from bbt_ipt.core import progress
from bbt_ipt.core.markup import one_line

_SECONDS_BETWEEN_LINES = 20.0
_SECONDS_BEFORE_A_MINOR_BAR = 2.0


@dataclass(eq=False)
class _Stage:
    description: str
    total: float | None
    expected_seconds: float
    done: float = 0.0
    status: str = ""
    began: float = field(default_factory=time.monotonic)
    advanced: float = 0.0

    def in_words(self) -> str:
        now = time.monotonic()
        if not (self.total and self.done):
            so_far = f"{self.description}: {progress.in_words(now - self.began)} so far"
            left = self.began + self.expected_seconds - now
            return f"{so_far}, about {progress.in_words(left)} left" if left > 0 else so_far
        ends = self.began + (self.advanced - self.began) * self.total / self.done
        parts = (f"{self.done:.0f}/{self.total:.0f}", self.status, f"{progress.in_words(ends - now)} left")
        return f"{self.description}: {', '.join(filter(None, parts))}"


class _Terminal(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn("{task.completed:.0f}/{task.total:.0f}"),
            bars.TextColumn("{task.fields[status]}", markup=False),
            bars.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=300,
        )
        self._said: set[str] = set()
        self._stages: list[_Stage] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = ("Warning: " if record.levelno >= logging.WARNING else "") + one_line(record.getMessage())
        if message not in self._said:  # a sweep would repeat a task's notices in every cell
            self._said.add(message)
            self._console.print(Text(message))

    @contextmanager
    def display(
        self, description: str, total: float | None, is_minor: bool, seconds: float
    ) -> Iterator[progress.Update]:
        stage = _Stage(one_line(description), total, seconds)
        self._stages.append(stage)
        bar = self._bars.add_task(stage.description, total=total, status="", visible=not is_minor)
        if self._console.is_terminal:
            self._bars.start()

        def update(done: float, status: str) -> None:
            stage.done = done
            stage.status = one_line(status)
            stage.advanced = time.monotonic()
            is_visible = not is_minor or stage.advanced > stage.began + _SECONDS_BEFORE_A_MINOR_BAR
            self._bars.update(bar, completed=done, status=stage.status, visible=is_visible)

        try:
            yield update
        finally:
            self._stages.remove(stage)
            self._bars.remove_task(bar)
            if self._console.is_terminal and not self._stages:
                self._bars.stop()

    def keep_telling(self, has_ended: threading.Event) -> None:
        """From a thread of its own, so that no long step can keep it silent."""
        while not has_ended.wait(_SECONDS_BETWEEN_LINES):
            stages = list(self._stages)
            if stages and not self._console.is_terminal:
                self._console.print(Text("; ".join(stage.in_words() for stage in stages)))


@contextmanager
def reporting() -> Iterator[None]:
    terminal = _Terminal()
    level = progress.log.level
    has_ended = threading.Event()
    threading.Thread(target=terminal.keep_telling, args=[has_ended], daemon=True).start()
    progress.log.addHandler(terminal)
    progress.log.setLevel(logging.INFO)
    progress.log.propagate = False
    try:
        with progress.shown_by(terminal.display):
            yield
    finally:
        has_ended.set()
        progress.log.removeHandler(terminal)
        progress.log.setLevel(level)
        progress.log.propagate = True
