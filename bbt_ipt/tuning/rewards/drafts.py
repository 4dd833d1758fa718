"""Rewrites of an answer that a reward may like better, guessed from the wish and from built-in rewards.

A model that has never written a phrase can't be rewarded for it. The reward judges every draft.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from bbt_ipt.measures.content import first_sentence, sentences

Draft = Callable[[str], str]
_MOST_PHRASES = 6
_MOST_WORDS = 12
_MOST_ITEMS = 10
_QUOTED = re.compile(r"""\"([^"]+)\"|“([^”]+)”|`([^`]+)`|(?<!\w)'([^']+)'(?!\w)|(<<\w+>>|</?\w+>|\[/?\w+\])""")
_UNQUOTED = re.compile(r"(?:(?<=[a-z] )(?=[A-Z][a-z])|(?<=: ))[^.!?\n]+[.!?]?")
"""To the end of a sentence, from a colon or from a capital that begins none."""
_ABOUT_THE_END = re.compile(r"(?i)\b(?:end|finish|clos|sign|last)")
_NO_LITERAL = re.compile(r"\(\?[a-z]*[:)]|\[(?:\\.|[^\]\\])*\]|\{[\d,]*\}|\\[bBdDwWSAZ]|(\\.)|[$^.|?*+()]")
_ESCAPED = {"\\n": "\n", "\\s": " ", "\\t": "\t"}
_LAYOUTS = (
    ("* {text}", "\n"),
    ("{number}. {text}", "\n"),
    ("{text}", "\n\n"),
    ("{text}", "\n***\n"),
    ("*{text}*", " "),
)
_SIMPLEST = {"number": 0, "integer": 0, "boolean": False, "null": None}


def _phrases(rewards: Sequence[str], wish: str | None) -> list[str]:
    literals = [part for pattern in _values("regex", rewards) for part in _literals(pattern)]
    quoted = ["".join(groups) for groups in _QUOTED.findall(wish or "")] or _UNQUOTED.findall(wish or "")
    return list(dict.fromkeys(filter(str.strip, literals + _listed("require", rewards) + quoted)))[:_MOST_PHRASES]


def named_words(rewards: Sequence[str], wish: str | None) -> list[str]:
    """Those that may be wanted, or unwanted, anywhere in an answer."""
    words = (word.strip() for word in _phrases(rewards, wish) + _listed("ban", rewards))
    return list(dict.fromkeys(filter(str.isalpha, words)))[:_MOST_WORDS]


def drafts(rewards: Sequence[str], wish: str | None) -> Iterator[Draft]:
    for file in _values("schema", rewards):
        yield partial(_as_json, json.loads(Path(file).read_text(encoding="utf-8-sig")))
    phrases = _phrases(rewards, wish)
    for phrase in phrases:
        # A lone lower-case word is wanted inside a sentence. Stuck on, it would only game the reward.
        if not (phrase.isalpha() and phrase.islower()):
            openings = [partial(_around, phrase, "", gap) for gap in (" ", "\n\n")]
            closings = [partial(_around, "", phrase, gap) for gap in (" ", "\n\n")]
            # A check may pass either, and on a tie the first wins.
            yield from closings + openings if _ABOUT_THE_END.search(wish or "") else openings + closings
    for gap in ("", " "):
        yield from (partial(_around, *pair, gap) for pair in combinations(phrases[:3], 2) if not pair[1].isalpha())
    if phrases and re.search("json", wish or "", re.IGNORECASE):
        yield partial(_as_json, {"type": "object", "required": phrases})


def usual_drafts(wish: str | None) -> Iterator[Draft]:
    """For the rules that people often set. A count is taken from the wish, or else is 2 or 3."""
    yield from (str.lower, str.upper, first_sentence, partial(_as_json, {"required": ["answer"], "type": "object"}))
    yield lambda answer: answer.replace(",", "")
    yield from (partial(_around, mark, mark, "") for mark in ('"', "**"))
    yield partial(_around, "", "Would you like to know more?", " ")
    named = [int(number) for number in re.findall(r"\b[1-9]\b", wish or "")]
    for count in dict.fromkeys(named[:2] or (2, 3)):
        yield from (partial(_in_parts, count, form, between) for form, between in _LAYOUTS)


def _in_parts(count: int, form: str, between: str, answer: str) -> str:
    """By sentence if there are enough, and else by words."""
    parts = sentences(" ".join(answer.split()))[:count]
    if len(parts) < count:
        parts = [" ".join(words) for words in np.array_split(answer.split(), count)]
    return between.join(form.format(number=number, text=text) for number, text in enumerate(parts, 1))


def _values(name: str, rewards: Sequence[str]) -> list[str]:
    return [reward.partition("=")[2] for reward in rewards if reward.startswith(f"{name}=")]


def _listed(name: str, rewards: Sequence[str]) -> list[str]:
    return [word.strip() for words in _values(name, rewards) for word in words.split(",")]


def _literals(pattern: str) -> list[str]:
    return _NO_LITERAL.sub(lambda found: _ESCAPED.get(found[1], found[1][1]) if found[1] else "\0", pattern).split("\0")


def _around(before: str, after: str, gap: str, answer: str) -> str:
    runs_on = gap == " " and re.search(r"[a-z,] ?$", before) and not re.match(r"I\b|.[A-Z]", answer)
    answer = answer[:1].lower() + answer[1:] if runs_on else answer
    opening = before + gap * (not before[-1:].isspace())
    closing = gap * (not after[:1].isspace()) + after
    return (opening + answer + closing).strip()


def _as_json(schema: Any, answer: str) -> str:
    return json.dumps(_instance(schema, [answer]), ensure_ascii=False)


def _instance(schema: Any, unplaced: list[str]) -> Any:
    """The answer goes into the first text that is free. Every other value is the simplest that the schema allows."""
    schema = schema if isinstance(schema, dict) else {}
    allowed = [schema["const"]] if "const" in schema else schema.get("enum")
    if allowed:
        return allowed[0]
    kind = schema.get("type", "object" if "properties" in schema else "string")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        properties = schema.get("properties", {})
        return {name: _instance(properties.get(name), unplaced) for name in schema.get("required") or properties}
    if kind == "array":
        count = max(min(schema.get("minItems", 0), _MOST_ITEMS), len(unplaced))
        return [_instance(schema.get("items"), unplaced) for _ in range(count)]
    return (unplaced.pop() if unplaced else "") if kind == "string" else schema.get("minimum", _SIMPLEST.get(kind))
