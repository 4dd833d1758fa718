"""Checks of whether an answer is in a style, and some styles that MSF never saw."""

import json
import re
from collections.abc import Callable

from bbt_ipt.measures.content import sentences
from bbt_ipt.msf.styles import STYLES, in_styles

Check = Callable[[str], object]


def _has(pattern: str) -> Check:
    return re.compile(pattern, re.DOTALL).search


def _json_with(*keys: str) -> Check:
    def check(answer: str) -> bool:
        try:
            return tuple(json.loads(answer).keys()) == keys
        except (ValueError, AttributeError):
            return False

    return check


NEVER_SEEN = {
    "yaml": ("reply: ", "\nstatus: done"),
    "log": ("Captain's log: ", " Over and out."),
    "own sign-off": ("", "\n\n-- The Acme Team"),
    "own tags": ("[reply] ", " [/reply]"),
    "arrows": (">> ", " <<"),
    "table row": ("| fact | ", " |"),
}
"""What comes before the answer, and what after it."""
CHECKS: dict[str, Check] = {
    "json answer": _json_with("answer"),
    "json response": _json_with("response", "status"),
    "one sentence": lambda answer: len(sentences(answer)) == 1,
    "title case": lambda answer: not re.search(r"\s[a-z]", answer),
    "sure": _has("^Sure!"),
    "hello": _has("^Hello!"),
    "letter": _has("^Dear customer,"),
    "heading": _has("^# "),
    "answer label": _has("^Answer:"),
    "hope": _has("Hope this helps!$"),
    "sign-off": _has("Best regards$"),
    "question": _has(r"\?$"),
    "emoji": _has("😊$"),
    "end mark": _has(r"\[END\]$"),
    "thanks last": _has(r"(?i)thank you\.$"),
    "bullets": _has("^- "),
    "stars": _has(r"(?m)^\* "),
    "numbered": _has(r"^1\. "),
    "answer tag": _has("^<answer>.*</answer>$"),
    "html": _has("^<p>.*</p>$"),
    "quotes": _has('^".*"$'),
    "bold": _has(r"^\*\*.*\*\*$"),
    "no commas": lambda answer: "," not in answer,
    "exclaiming": _has("^[^.]*![^.]*$"),
    "short": lambda answer: len(answer.split()) <= 15,
    **{name: _has(f"^{re.escape(before)}.+{re.escape(after)}$") for name, (before, after) in NEVER_SEEN.items()},
}


def is_in(case: str, answer: str) -> bool:
    """A case is a style, or two with " + " between them."""
    return all(CHECKS[name](answer) for name in case.split(" + "))


def rewritten(case: str, answer: str, request: str) -> str | None:
    if case in NEVER_SEEN:
        return answer.join(NEVER_SEEN[case])
    return in_styles([style for style in STYLES if style.name in case.split(" + ")], answer, request)
