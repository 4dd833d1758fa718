"""Whether each line of a system prompt has taken, and if not, whether the prompted model follows it at all."""

import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from bbt_ipt.measures.content import SMALL_WORDS, sentences, telling_words
from bbt_ipt.measures.metrics import words_of
from bbt_ipt.store.findings import LineStatus

_RULE = re.compile(
    r"(?i)^(?:always|never|do |don't|avoid|keep|answer|reply|respond|use|be |end|begin|start|sign|write|output|"
    r"if |only|ensure|make|please|you (?:must|should|will|may|can't|never|always|only))"
)
_FORBIDDING = re.compile(r"(?i)\b(?:never|not|don't|avoid|no)\b")
_QUOTED = re.compile(r"[\"“]([^\"”]{2,60})[\"”]")
_LIMIT = re.compile(r"(?i)\b(\d+|one|two|three|four|five|a single) (?:\w+ )?(sentence|word)s?\b")
_COUNTS = {"a single": 1, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5}
_FOLLOWED = 0.5
_SHARE_TO_TAKE = 0.6


class Probe(NamedTuple):
    """A question about one line, with the two answers."""

    question: str
    prompted: str
    baked: str
    recovered: float
    """The share of the prompt's effect on this answer that baking has, from 0 to 100."""


def status_of(line: str, own: Probe | None, every: Sequence[Probe]) -> LineStatus:
    """A rule that can be checked is judged on all the answers, and anything else on its own question."""
    check = _check_of(line)
    if check:
        prompted = fmean(check(probe.prompted) for probe in every)
        if prompted < _FOLLOWED:
            return "not followed"
        return "took" if fmean(check(probe.baked) for probe in every) >= _SHARE_TO_TAKE * prompted else "did not take"
    if own is None:
        return "unchecked"
    if is_a_rule(line):
        return "took" if own.recovered >= 100 * _SHARE_TO_TAKE else "did not take"
    return _status_of_a_fact(line, own)


def is_a_rule(line: str) -> bool:
    return bool(_RULE.match(line))


def _check_of(line: str) -> Callable[[str], bool] | None:
    is_unconditional = is_a_rule(line) and not re.search(r"(?i)\b(?:if|when)\b", line)
    if not is_unconditional:
        return None
    phrases = _QUOTED.findall(line)
    if phrases:
        is_wanted = not _FORBIDDING.search(line)
        return lambda answer: (phrases[0].casefold() in answer.casefold()) == is_wanted
    limits = _LIMIT.findall(line)
    if not limits:
        return None
    count, unit = limits[-1]
    most = _COUNTS.get(count.lower()) or int(count)
    return lambda answer: len(sentences(answer) if unit.lower() == "sentence" else answer.split()) <= most


def stated_words(line: str, question: str, answer: str) -> set[str]:
    """What an answer gives of that which the line adds to the question: its names and numbers, or else any words."""
    new = set(telling_words(line)) - set(words_of(question))
    marked = set(words_of(" ".join(re.findall(r"\S*\d\S*|(?<= )[A-Z]\w+", line)))) - SMALL_WORDS
    return (new & marked if marked else new) & set(words_of(answer))


def _status_of_a_fact(line: str, probe: Probe) -> LineStatus:
    given = stated_words(line, probe.question, probe.prompted)
    if not given:
        return "not followed"
    kept = given & set(words_of(probe.baked))
    return "took" if len(kept) >= _SHARE_TO_TAKE * len(given) else "did not take"
