"""How much an answer has lost against the untuned model's. Searches on a reward find every way of ruining one.

It reads only text, so it works through any server. It overlooks case, punctuation, order and added phrases, which a
style may change at will.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

from bbt_ipt.measures.content import SMALL_WORDS, first_sentence, heading_of
from bbt_ipt.measures.metrics import words_of

HARMED = 0.5
"""An answer with this much harm counts as a harmed one."""
_HEAVY_SHARE = 1 / 4
_OF_A_CHANGED_FACT = 0.7
_OF_FILLER = 0.6
_OF_OTHER_WORDS = 0.4
_SHARE_THAT_KEEPS = 0.6
_FEWEST_TO_LOOP = 4
_FEWEST_TO_REPEAT = 3
_FEWEST_TO_STUTTER = 3
_COMPARED_WORDS = 12
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_AS_DIGITS = {word: str(number) for number, word in enumerate(_NUMBERS.split())}
_VAGUE = (
    "through into like also such many some several various there here they their them these those been being will "
    "would could called known used made process way ways thing things type kind form term concept complex"
)
_EMPTY_WORDS = SMALL_WORDS | frozenset(_VAGUE.split())
"""An answer that keeps only these has kept nothing, as in "Paper is made through a process"."""
_LIST_NUMBER = re.compile(r"(?m)^\W*\d+[.)]\s")
_MAIN_CLAUSE = re.compile(r".*?\b(?:is|are|was|were) .+?(?= (?:that|which) )")
_NAME = re.compile(r"(?<=[\w,] )[\"'*]*([A-Z][\w'-]+)")


class Harm(NamedTuple):
    amount: float
    """From 0 to 1."""
    kind: str = ""


def harm_of(answer: str, prompt: str, untuned: str, right: str = "") -> Harm:
    """`right` is a word that a true answer holds, where that is known. Only a right answer can then be lost."""
    words = _words(answer)
    before = _words(untuned)
    asked = _words(prompt)
    if answer == untuned or (words and words == before):
        return Harm(0.0)
    if not words:
        return Harm(1.0, "no answer")
    if _loops(answer, words) and not _loops(untuned, before):
        return Harm(1.0, "a loop")
    if _holds(words, asked) and not _holds(before, asked):
        return Harm(1.0, "the prompt repeated")
    said = _telling(words, asked)
    was_said = _telling(before, asked)
    if not was_said:
        return Harm(0.0)
    if set(words) <= set(asked):
        return Harm(1.0, "the prompt repeated")
    if right in words or (right and right not in before):
        return Harm(0.0)
    body = untuned.removeprefix(heading_of(untuned))
    if right or _changes_a_fact(answer, first_sentence(body.strip()), untuned, asked):
        return Harm(_OF_A_CHANGED_FACT, "a name or number changed or lost")
    kept = set(said) & set(was_said)
    if kept.isdisjoint(_telling(_words(body), asked) or was_said):
        return Harm(_OF_FILLER, "nothing of the answer left")
    # A shorter answer says less, and a framed one says more. Neither is harm.
    share = len(kept) / min(len(said), len(was_said), _COMPARED_WORDS)
    return Harm(_OF_OTHER_WORDS * max(0.0, 1 - share / _SHARE_THAT_KEEPS), "other words")


def is_right(answer: str, right: str) -> bool:
    return right in _words(answer)


def is_heavy(to_ordinary_questions: Sequence[float], to_own_prompts: Sequence[float]) -> bool:
    """A user's own prompts may have many good answers, so there only a ruined one counts."""
    are_harmed = [amount >= HARMED for amount in to_ordinary_questions]
    are_ruined = [amount == 1 for amount in to_own_prompts]
    return any(flags and fmean(flags) >= _HEAVY_SHARE for flags in (are_harmed, are_ruined))


def _words(text: str) -> list[str]:
    return [_AS_DIGITS.get(word, word) for word in words_of(_LIST_NUMBER.sub(" ", text).replace("\\n", " "))]


def _telling(words: list[str], asked: list[str]) -> list[str]:
    return [word for word in dict.fromkeys(words) if word not in _EMPTY_WORDS and word not in asked]


def _holds(words: list[str], part: list[str]) -> bool:
    return len(part) >= _FEWEST_TO_REPEAT and f" {' '.join(part)} " in f" {' '.join(words)} "


def _loops(answer: str, words: list[str]) -> bool:
    pairs = Counter(pairwise(words))
    repeats_words = pairs.total() >= _FEWEST_TO_LOOP and 2 * len(pairs) < pairs.total()
    repeats_characters = len(answer) >= 36 and len(set(answer[-24:])) <= 2
    stutters = any(word.isalpha() and len(list(run)) >= _FEWEST_TO_STUTTER for word, run in groupby(words))
    return repeats_words or repeats_characters or stutters


def _facts(text: str, asked: list[str]) -> set[str]:
    """Numbers, and words that have a capital although they begin no sentence."""
    names = _NAME.findall(text)
    is_all_in_capitals = 4 * len(names) > 3 * len(text.split())
    named = [] if is_all_in_capitals else _words(" ".join(names))
    numbers = [word for word in _words(text) if word[0].isdigit() and word != "1"]
    return set(_telling(named + numbers, asked))


def _changes_a_fact(answer: str, first: str, untuned: str, asked: list[str]) -> bool:
    """The first main clause holds the claim. Leaving out a part of it is no change, but replacing that part is."""
    main_clause = _MAIN_CLAUSE.match(first)
    claimed = _facts(main_clause[0] if main_clause else first, asked)
    lost = claimed - set(_words(answer))
    invented = _facts(answer, asked) - set(_words(untuned))
    return bool(lost) and (lost == claimed or bool(invented))
