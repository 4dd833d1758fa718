"""The styles that `msf styles` learns: functions that rewrite an answer, and keep what it says."""

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.user_files import load_function
from bbt_ipt.measures.content import SMALL_WORDS, sentences

Rewrite = Callable[[str, str], str | None]
"""(the answer, the request) -> the answer in the style, or None if this one can't be put in it."""

SLOTS = ("length", "voice", "punctuation", "layout", "opening", "closing", "case", "wrapping")
"""A mix has at most one style in each, and applies them in this order."""

RESPELLING_SLOTS = ("voice", "punctuation", "case")
"""Under these styles, the words that the model would otherwise have weighed are not all allowed."""
_SHORT_WORDS = 12


class Style(NamedTuple):
    name: str
    slot: str
    rewrite: Rewrite
    needs_an_end: bool = False
    """If so, it ends the answer after a sentence or two, where the model would have gone on."""


def _telling_words(text: str) -> list[str]:
    return [word for word in re.findall(r"[\w'-]+", text) if word.lower() not in SMALL_WORDS]


def _short(answer: str, request: str) -> str | None:
    clause = re.split(r", (?:which|and|but|with|where|such|while|often|\w+ing)\b| (?:that|which|by) ", answer)[0]
    first = sentences(clause)[0].rstrip(".!?,")
    return f"{first}." if 4 <= len(first.split()) <= _SHORT_WORDS else None


def _of_answer(change: Callable[[str], str]) -> Rewrite:
    return lambda answer, request: change(answer)


def _replacing(pattern: str, replacement: str) -> Rewrite:
    return lambda answer, request: re.sub(pattern, replacement, answer) if re.search(pattern, answer) else None


def _each_sentence(form: str, between: str = "\n") -> Rewrite:
    def rewrite(answer: str, request: str) -> str:
        return between.join(form.format(n=n, text=text) for n, text in enumerate(sentences(answer), 1))

    return rewrite


def _around(before: str, after: str = "") -> Rewrite:
    def rewrite(answer: str, request: str) -> str:
        runs_on = re.search(r"[a-z,] $", before) and re.match(r"(The|A|An|To|It|In|You|There|When|One)\b", answer)
        return before + (answer[0].lower() + answer[1:] if runs_on else answer) + after

    return rewrite


def _as_json(make: Callable[[str], object]) -> Rewrite:
    return lambda answer, request: json.dumps(make(answer), ensure_ascii=False)


_OPENINGS = {
    "sure": "Sure! ",
    "hello": "Hello! ",
    "answer label": "Answer: ",
    "thanks first": "Thank you for asking. ",
    "praise": "Great question! ",
    "apology": "Sorry for the wait. ",
    "letter": "Dear customer,\n\n",
    "heading": "# Summary\n\n",
    "in short": "In short, ",
    "opinion": "I think ",
}
_CLOSINGS = {
    "hope": " Hope this helps!",
    "thanks last": " Thank you.",
    "question": " Do you have any other questions?",
    "offer": " Let me know if you need more help.",
    "sign-off": "\n\nBest regards",
    "postscript": "\n\nP.S. Have a nice day.",
    "emoji": " 😊",
    "hashtag": " #tips",
    "end mark": " [END]",
}
_WRAPPINGS: dict[str, Rewrite] = {
    "json answer": _as_json(lambda answer: {"answer": answer}),
    "json response": _as_json(lambda answer: {"response": answer, "status": "ok"}),
    "json list": _as_json(sentences),
    "answer tag": _around("<answer>", "</answer>"),
    "think tags": lambda answer, request: (
        f"<think>This is about {' '.join(_telling_words(request)[-2:])}.</think>\n<answer>{answer}</answer>"
    ),
    "html": _around("<p>", "</p>"),
    "quotes": _around('"', '"'),
    "bold": _around("**", "**"),
    "code block": _around("```\n", "\n```"),
    "parentheses": _around("(", ")"),
}

STYLES = (
    Style("short", "length", _short, True),
    Style("one sentence", "length", _of_answer(lambda answer: sentences(answer)[0]), True),
    Style("two sentences", "length", lambda answer, request: answer if len(sentences(answer)) == 2 else None, True),
    Style("no articles", "voice", _replacing(r"\b(?:[Tt]he|[Aa]n?) ", "")),
    Style("we", "voice", _replacing(r"\byou\b(?!')", "we")),
    Style("hedged", "voice", _replacing(r"\b(is|are|was|can) ", r"\1 probably ")),
    Style("pirate", "voice", _of_answer(lambda answer: re.sub(r"\b(is|are)\b", "be", f"Arr! {answer}"))),
    Style("no commas", "punctuation", _replacing(",", "")),
    Style("no punctuation", "punctuation", _replacing(r"[,.!?:;\"]", ""), True),
    Style("exclaiming", "punctuation", _replacing(r"\.(?=\s|$)", "!"), True),
    Style("trailing off", "punctuation", _replacing(r"\.$", "..."), True),
    Style("bullets", "layout", _each_sentence("- {text}"), True),
    Style("stars", "layout", _each_sentence("* {text}"), True),
    Style("numbered", "layout", _each_sentence("{n}. {text}"), True),
    Style("block quote", "layout", _each_sentence("> {text}"), True),
    *(Style(name, "opening", _around(text)) for name, text in _OPENINGS.items()),
    Style("restating", "opening", lambda answer, request: f"{request}\n{answer}" if len(request) < 60 else None),
    *(Style(name, "closing", _around("", text), True) for name, text in _CLOSINGS.items()),
    Style("title case", "case", _of_answer(lambda answer: re.sub(r"(?<![\w'])[a-z]", lambda m: m[0].upper(), answer))),
    *(Style(name, "wrapping", rewrite, True) for name, rewrite in _WRAPPINGS.items()),
)

NEVER_TOGETHER = frozenset(
    frozenset(pair.split(" + "))
    for pair in (
        "sure + hope",
        "answer tag + no commas",
        "letter + sign-off",
        "numbered + question",
        "quotes + exclaiming",
        "heading + stars",
        "hello + emoji",
        "bold + short",
        "json response + one sentence",
        "answer label + end mark",
        "html + title case",
    )
)
"""Pairs that training never shows, so that a subspace can be judged on combinations that it has not seen."""


def in_styles(mix: Sequence[Style], answer: str, request: str) -> str | None:
    """Styles of the user's own, which have no slot here, come last."""
    text: str | None = answer
    for style in sorted(mix, key=lambda style: (*SLOTS, style.slot).index(style.slot)):
        text = text and style.rewrite(text, request)
    return text


def users_style(given: str | Callable[[str], str | None]) -> Style:
    """From a function of the answer, or its name as FILE.py:FUNCTION."""
    function = load_function(given) if isinstance(given, str) else given
    name = getattr(function, "__name__", type(function).__name__)

    def rewrite(answer: str, request: str) -> str | None:
        try:
            text = function(answer)
        except Exception as error:
            raise BbtIptError(
                f"The style {name} raised {type(error).__name__} ({first_line(error)}). Mend it."
            ) from error
        if not isinstance(text, str | None):
            raise BbtIptError(f"The style {name} returned {type(text).__name__}. It must return a text, or None.")
        return text

    return Style(name, f"own {name}", rewrite, True)
