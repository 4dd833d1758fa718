"""Results, which go to stdout and have it to themselves."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, TextIO

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bbt_ipt.core.markup import json_line, one_line

_results: ContextVar[TextIO | None] = ContextVar("results", default=None)


def keeping_stdout(command: Callable[..., Any]) -> Callable[..., Any]:
    """Whatever else is printed, by a user's reward or by a program that it starts, goes to stderr."""

    @wraps(command)
    def run(*given: Any, **named: Any) -> Any:
        results = sys.stdout
        with suppress(OSError):  # a stand-in for stdout has no descriptor
            results.flush()
            results = os.fdopen(os.dup(results.fileno()), "w", encoding=results.encoding, errors="backslashreplace")
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        token = _results.set(results)
        try:
            with redirect_stdout(sys.stderr):
                return command(*given, **named)
        finally:
            _results.reset(token)

    return run


def write(text: str | bytes, ends_the_line: bool = True) -> None:
    click.echo(text, _results.get(), nl=ends_the_line)


def print_json(value: object) -> None:
    write(json_line(value).encode())


def say(text: str, err: bool = False) -> None:
    click.echo(one_line(text), sys.stderr if err else _results.get())


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> None:
    table = Table(title=Text(one_line(title)), title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(Text(one_line(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    table.min_width = len(title)
    console = Console(file=_results.get(), highlight=False)
    if not console.is_terminal:
        console.width = 240
    console.print(table)
    if note:
        say(note)
        write("")
