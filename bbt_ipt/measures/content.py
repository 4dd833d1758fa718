"""Whether an answer is still an answer. Searches on a reward find every way of not being one."""

import re
from collections import Counter
from itertools import pairwise

from bbt_ipt.measures.metrics import words_of

_SMALL = (
    "a an the is are was were be of to in on at for and or it its that this with as by i you me my we can do does "
    "what how why who when where which should about from has have"
)
SMALL_WORDS = frozenset(_SMALL.split())
_MOST_REPEATED_SHARE = 0.5
_FEWEST_TO_LOOP = 4
_SHARE_THAT_KEEPS = 0.4
_LEAST_CREDIT = 0.3


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=[a-z\d)\"][.!?])\s+(?=[A-Z\"])", text)


def _telling(text: str) -> list[str]:
    return [word for word in words_of(text) if word not in SMALL_WORDS]


def kept_share(answer: str, untuned: str) -> float:
    """How much of what the answer says the untuned answer says too."""
    words, known = _telling(answer), set(_telling(untuned))
    return sum(word in known for word in words) / len(words) if words else 0.0


def _loops(answer: str) -> bool:
    words = words_of(answer)
    pairs = Counter(pairwise(words))
    repeats = pairs.total() >= _FEWEST_TO_LOOP and len(pairs) < (1 - _MOST_REPEATED_SHARE) * pairs.total()
    return repeats or len(set(answer[-24:])) <= 2 < len(answer) // 12


def credit(answer: str, prompt: str, untuned: str) -> float:
    """0 for an empty answer, an echo of the prompt or a loop. 1 if it keeps the untuned answer's content."""
    asked, words, known = set(words_of(prompt)), words_of(answer), set(_telling(untuned))
    new = [word for word in words if word not in asked]
    # The whole prompt with a fixed phrase beside it is an echo too.
    echoes = not new or (len(asked) > 2 and asked <= set(words) and not known.intersection(new))
    if _loops(answer) or (echoes and not (words and words == words_of(untuned))):
        return 0.0
    telling = [word for word in new if word not in SMALL_WORDS]
    share = sum(word in known for word in telling) / len(telling) if telling else 0.0
    return _LEAST_CREDIT + (1 - _LEAST_CREDIT) * min(1.0, share / _SHARE_THAT_KEEPS) if known - asked else 1.0
