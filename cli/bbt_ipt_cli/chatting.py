"""bbt-ipt chat"""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import click

import bbt_ipt
from bbt_ipt.core.limits import MOST_TURNS
from bbt_ipt_cli import console, options

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NEW_CONVERSATION = "/new"


@click.command()
@click.argument("run")
@click.option("--untuned", "--compare", is_flag=True, help="Show the untuned model's answer beside each tuned one.")
@click.option("--system", metavar="TEXT", help="A system prompt, in place of the run's own.")
@options.answering
@options.placement
def chat(run: str, untuned: bool, system: str | None, **flags: Any) -> None:
    """Talk to a run that writes text.

    If standard input is no terminal, each of its lines is a turn. /new begins a new conversation.
    """
    opening = [{"role": "system", "content": system}] if system else []
    # Each model has its own conversation, or the untuned one would copy the tuned answers' style.
    titles = {False: "Tuned:   ", True: "Untuned: "} if untuned else {False: ""}
    conversations: dict[bool, list[dict[str, str]]] = {}
    with closing(bbt_ipt.load(run, **options.given(flags))) as tuned:
        if tuned.record["framing"]["kind"] != "generation":
            raise bbt_ipt.BbtIptError(f"{run} chooses among answers, and writes no replies. Use `bbt-ipt predict`.")
        for text in _typed():
            if text == _NEW_CONVERSATION:
                conversations.clear()
                continue
            for is_untuned, title in titles.items():
                turns = [*conversations.get(is_untuned, [])[4 - MOST_TURNS :], {"role": "user", "content": text}]
                answer = _shown(title, tuned.chat(opening + turns, untuned=is_untuned))
                conversations[is_untuned] = [*turns, {"role": "assistant", "content": answer}]


def _typed() -> Iterator[str]:
    if not sys.stdin.isatty():
        lines = click.open_file("-", encoding="utf-8-sig", errors="replace")
        yield from filter(None, map(str.strip, lines))
        return
    console.say(f"Type a message. {_NEW_CONVERSATION} begins again, and Ctrl-D ends.", err=True)
    with suppress(click.Abort):
        while True:
            yield from filter(None, [click.prompt("You", err=True).strip()])


def _shown(title: str, pieces: Iterator[str]) -> str:
    """An answer can't command the terminal."""
    console.write(title, ends_the_line=False)
    answer = ""
    for piece in pieces:
        answer += piece
        console.write(_CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], piece), ends_the_line=False)
    console.write("")
    return answer
