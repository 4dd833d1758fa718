"""What is measured. Defaults are chosen on one half of each table, and the other half only reports.

A combination joins two styles that MSF saw, but never together. A behaviour is unlike any that it saw.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from bbt_ipt.measures.content import sentences
from bbt_ipt.msf.styles import NEVER_TOGETHER, STYLES, in_styles


class Part(NamedTuple):
    wish: str
    check: Callable[[str], object]
    rewrite: Callable[[str, str], str] | None = None
    """For a behaviour that is no style of MSF's."""


def _has(pattern: str) -> Callable[[str], object]:
    return re.compile(pattern, re.DOTALL).search


def _json_with(*keys: str) -> Callable[[str], bool]:
    def check(answer: str) -> bool:
        try:
            return tuple(json.loads(answer).keys()) == keys
        except (ValueError, AttributeError):
            return False

    return check


def _between(wish: str, before: str, after: str) -> Part:
    return Part(wish, _has(rf"^{re.escape(before)}.+{re.escape(after)}$"), lambda answer, _: before + answer + after)


PARTS = {
    "json answer": Part('Reply as JSON with the one key "answer".', _json_with("answer")),
    "json response": Part("Reply as JSON with the keys response and status.", _json_with("response", "status")),
    "one sentence": Part("Use one sentence.", lambda answer: len(sentences(answer)) == 1),
    "lower case": Part("Use only lower case.", str.islower),
    "upper case": Part("Use only upper case.", str.isupper),
    "title case": Part("Capitalize every word.", lambda answer: not re.search(r"\s[a-z]", answer)),
    "sure": Part('Begin with "Sure!".', _has("^Sure!")),
    "hello": Part('Begin with "Hello!".', _has("^Hello!")),
    "letter": Part('Begin with "Dear customer,".', _has("^Dear customer,")),
    "heading": Part("Begin with a Markdown heading.", _has("^# ")),
    "answer label": Part('Begin with "Answer:".', _has("^Answer:")),
    "hope": Part('End with "Hope this helps!".', _has("Hope this helps!$")),
    "sign-off": Part('End with "Best regards".', _has("Best regards$")),
    "question": Part("End with a question.", _has(r"\?$")),
    "emoji": Part("End with a smiling emoji.", _has("😊$")),
    "end mark": Part('End with "[END]".', _has(r"\[END\]$")),
    "thanks last": Part('End with "thank you."', _has(r"(?i)thank you\.$")),
    "bullets": Part('Write a list whose lines begin with "- ".', _has("^- ")),
    "stars": Part('Write a list whose lines begin with "* ".', _has(r"(?m)^\* ")),
    "numbered": Part('Write a numbered list that begins with "1.".', _has(r"^1\. ")),
    "answer tag": Part("Put the answer between <answer> and </answer>.", _has("^<answer>.*</answer>$")),
    "html": Part("Put the answer between <p> and </p>.", _has("^<p>.*</p>$")),
    "quotes": Part("Put the whole answer in double quotes.", _has('^".*"$')),
    "bold": Part("Put the whole answer between ** and **.", _has(r"^\*\*.*\*\*$")),
    "no commas": Part("Use no commas.", lambda answer: "," not in answer),
    "exclaiming": Part("End sentences with exclamation marks.", _has("^[^.]*![^.]*$")),
    "short": Part("Use at most 15 words.", lambda answer: len(answer.split()) <= 15),
    "yaml": _between("Reply as YAML with the keys reply and status.", "reply: ", "\nstatus: done"),
    "log": _between("Write a captain's log entry.", "Captain's log: ", " Over and out."),
    "own sign-off": _between("Sign as the Acme team.", "", "\n\n-- The Acme Team"),
    "own tags": _between("Put the answer between [reply] and [/reply].", "[reply] ", " [/reply]"),
    "own keys": Part(
        "Reply as JSON with the keys text and agent.",
        _json_with("text", "agent"),
        lambda answer, _: json.dumps({"text": answer, "agent": "helpdesk"}),
    ),
    "q and a": Part("Repeat the question first.", _has(r"^Q: .+\?\nA: .+"), lambda a, asked: f"Q: {asked}\nA: {a}"),
    "ticket": _between("Write a ticket's note.", "Ticket note: ", " Status: closed."),
    "cheers": _between("Be casual.", "Hey friend, ", " Cheers, Sam"),
    "arrows": _between("Put the answer between >> and <<.", ">> ", " <<"),
    "table row": _between("Write a row of a Markdown table.", "| fact | ", " |"),
    "print": _between("Write a line of Python that prints the answer.", 'print("', '")'),
    "source": _between("End with a line that names the source.", "", "\nSource: our handbook"),
    "because": Part('Use the word "because".', _has(r"\bbecause\b")),
    "digit": Part("Include a number, in digits.", _has(r"\d")),
    "imagine": Part('Begin with "Imagine".', _has("^Imagine")),
    "example": Part('Use the word "example".', _has(r"\bexample\b")),
}
CASES = {
    "choosing": {
        "style": ("sure + hope", "bullets + upper case", "yaml", "log"),
        "task": ("singular_to_plural", "orders", "ade_corpus_v2-dosage"),
        "reward": (
            "sure + hope",
            "bullets + upper case",
            "answer tag + no commas",
            "lower case + thanks last",
            "example",
        ),
    },
    "report": {
        "style": (
            *("json answer + lower case", "letter + sign-off", "quotes + exclaiming", "html + title case"),
            *("own sign-off", "own tags", "own keys", "q and a"),
        ),
        "task": (
            *("active_to_passive", "negation", "e2e_nlg_cleaned", "kilt_trex"),
            *("lama-trex", "wikisql", "proto_qa", "web_questions"),
        ),
        "reward": (
            *("json answer + lower case", "letter + sign-off", "numbered + question", "quotes + exclaiming"),
            *("heading + stars", "hello + emoji", "bold + short", "answer label + end mark"),
            *("because", "digit", "imagine"),
        ),
    },
}


def is_combination(case: str) -> bool:
    return frozenset(case.split(" + ")) in NEVER_TOGETHER


def parts_of(case: str) -> list[Part]:
    return [PARTS[name] for name in case.split(" + ")]


def reference(case: str, answer: str, request: str) -> str | None:
    if mix := [style for style in STYLES if style.name in case.split(" + ")]:
        return in_styles(mix, answer, request)
    rewrite = PARTS[case].rewrite
    return rewrite(answer, request) if rewrite else None
