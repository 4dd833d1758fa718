"""The sentences and the telling words of a text."""

import re

from bbt_ipt.measures.metrics import words_of

_SMALL = (
    "a an the is are was were be of to in on at for and or it its that this with as by i you me my we can do does "
    "what how why who when where which should about from has have"
)
SMALL_WORDS = frozenset(_SMALL.split())


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=[a-z\d)\"][.!?])\s+(?=[A-Z\"])", text)


def telling_words(text: str) -> list[str]:
    return [word for word in words_of(text) if word not in SMALL_WORDS]


def kept_share(answer: str, untuned: str) -> float:
    """How much of what the answer says the untuned answer says too."""
    words = telling_words(answer)
    known = set(telling_words(untuned))
    return sum(word in known for word in words) / len(words) if words else 0.0
