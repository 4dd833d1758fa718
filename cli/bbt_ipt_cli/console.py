"""What the terminal shows: notices and progress on stderr, results on stdout."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bbt_ipt.core import progress
from bbt_ipt.core.markup import json_line, one_line

_SECONDS_BETWEEN_LINES = 20


def print_json(value: object) -> None:
    click.echo(json_line(value).encode())


def say(text: str, err: bool = False) -> None:
    click.echo(one_line(text), err=err)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> None:
    table = Table(title=Text(one_line(title)), title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(Text(one_line(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    table.min_width = len(title)
    console = Console(highlight=False)
    (console if console.is_terminal else Console(highlight=False, width=240)).print(table)
    if note:
        say(note)
        click.echo()


class _Terminal(logging.Handler):
    """Bars on a terminal, and an occasional line where stderr goes to a file."""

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
        self._last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        message = ("Warning: " if record.levelno >= logging.WARNING else "") + one_line(record.getMessage())
        if message not in self._said:  # a sweep would repeat a task's notices in every cell
            self._said.add(message)
            self._console.print(Text(message))

    @contextmanager
    def display(self, description: str, total: float | None) -> Iterator[progress.Update]:
        task = self._bars.add_task(one_line(description), total=total, status="")
        if self._console.is_terminal:
            self._bars.start()

        def update(done: float, status: str) -> None:
            self._bars.update(task, completed=done, status=one_line(status))
            if not self._console.is_terminal and time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                left = next(t.time_remaining for t in self._bars.tasks if t.id == task)
                count = f"{done:.0f}/{total:.0f}" if total else f"{done:.0f}"
                parts = [count, status, f"{left:.0f} s left" if left else ""]
                self._console.print(Text(one_line(f"{description}: {', '.join(filter(None, parts))}")))

        try:
            yield update
        finally:
            self._bars.remove_task(task)
            if self._console.is_terminal and not self._bars.tasks:
                self._bars.stop()


@contextmanager
def reporting() -> Iterator[None]:
    terminal, level = _Terminal(), progress.log.level
    progress.log.addHandler(terminal)
    progress.log.setLevel(logging.INFO)
    progress.log.propagate = False
    try:
        with progress.shown_by(terminal.display):
            yield
    finally:
        progress.log.removeHandler(terminal)
        progress.log.setLevel(level)
        progress.log.propagate = True
