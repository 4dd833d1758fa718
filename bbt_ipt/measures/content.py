"""The sentences and the telling words of a text."""

import re

from bbt_ipt.measures.metrics import words_of

_SMALL = (
    "a an the is are was were be of to in on at for and or it its that this with as by i you me my we can do does "
    "what how why who when where which should about from has have"
)
SMALL_WORDS = frozenset(_SMALL.split())
_MOST_WORDS_OF_A_LABEL = 4
_SENTENCE_END = re.compile(r"""[.!?]["'*)]*$""")
_LIST_ITEM = re.compile(r"(?:[-*•]|\d+[.)]) ")


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=[a-z\d)\"][.!?])\s+(?=[A-Z\"])", text)


def heading_of(text: str) -> str:
    """The lines before an answer begins to say anything, such as a title, a greeting or "Here it is:"."""
    lines = text.splitlines(keepends=True)
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=False)):
        if not _leads_in(line.strip(), stands_apart=following.isspace()):
            return "".join(lines[:number])
    return ""


def _leads_in(line: str, stands_apart: bool) -> bool:
    if _SENTENCE_END.search(line) or _LIST_ITEM.match(line):
        return False
    return stands_apart or line.endswith(":") or len(line.split()) <= _MOST_WORDS_OF_A_LABEL


def first_sentence(text: str) -> str:
    """With any heading before it."""
    heading = heading_of(text)
    return heading + sentences(text.removeprefix(heading).partition("\n")[0])[0]


def telling_words(text: str) -> list[str]:
    return [word for word in words_of(text) if word not in SMALL_WORDS]


def kept_share(answer: str, untuned: str) -> float:
    """How much of what the answer says the untuned answer says too."""
    words = telling_words(answer)
    known = set(telling_words(untuned))
    return sum(word in known for word in words) / len(words) if words else 0.0
