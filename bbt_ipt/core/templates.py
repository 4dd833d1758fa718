"""Templates: the wording around an input. Only the template is parsed, never the user's text."""

import re
from functools import lru_cache
from typing import Protocol

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.records import ChatFrame, Family, Kind

TEXT = "{text}"
OPTIONS = "{options}"
MASK = "{mask}"
_SYNONYMS = {"{input}": TEXT, "{labels}": OPTIONS}
_FIELD = re.compile(r"(\{[A-Za-z_]\w*\})")
MOST_LISTED_LABELS = 20
MOST_LISTED_OPTIONS = 50
"""Each option is scored after the list of all, so a longer list would cost as its square."""
UNLISTED_INSTRUCTION = "What is this text about? Answer in a few words."


@lru_cache(maxsize=64)
def parse(template: str) -> tuple[str, ...]:
    """Literal pieces and fields, in order."""
    pieces = [_SYNONYMS.get(piece, piece) for piece in _FIELD.split(template) if piece]
    unknown = [p for p in pieces if _FIELD.fullmatch(p) and p not in (TEXT, OPTIONS, MASK)]
    if unknown:
        raise BbtIptError(f"The template has {listed(unknown)}. Its fields are {TEXT}, {OPTIONS} and {MASK}.")
    if pieces.count(TEXT) != 1 or pieces.count(OPTIONS) > 1 or pieces.count(MASK) > 1:
        raise BbtIptError(
            f"The template needs {TEXT} once and no field twice, as in 'Review: {TEXT} Options: {OPTIONS}'."
        )
    return tuple(pieces)


def check_template(field: str, template: str) -> None:
    """For a record's validator."""
    try:
        parse(template)
    except BbtIptError as error:
        raise ValueError(f"{field}: {str(error).rstrip('.')}") from error


def instructed(template: str, instruction: str) -> str:
    """The instruction stays text, whatever braces it holds."""
    line = _FIELD.sub(lambda field: f"{{ {field[0][1:-1]} }}", instruction.strip()) + "\n"
    return line + template.removeprefix(line)


def list_options(answers: tuple[str, ...], before: str) -> str:
    """One to a line where the field begins a line, as Flan was trained to read them; else in a row."""
    return "\n".join(f"- {answer}" for answer in answers) if before.endswith("\n") else ", ".join(answers)


class _Reader(Protocol):
    @property
    def family(self) -> Family: ...

    @property
    def chat(self) -> bool: ...


def default_template(info: _Reader, kind: Kind, labels: int = 0) -> str:
    # A long list of labels would crowd out the text and multiply the cost of every pass.
    lists_options = kind != "generation" and labels <= MOST_LISTED_LABELS
    listing = "\nOPTIONS:\n" if info.family == "seq2seq" else "\nOptions: "
    body = TEXT + listing + OPTIONS if lists_options else TEXT
    if info.family == "masked":
        return f"{body}\nAnswer: {MASK}."
    return f"{body}\nAnswer:" if info.family == "causal" and not info.chat else body


def for_run(info: _Reader, kind: Kind, labels: int, given: str | None, instruction: str | None) -> str:
    """Where the labels are too many to list, a general instruction takes their place."""
    if given is None and labels > MOST_LISTED_LABELS:
        instruction = instruction or UNLISTED_INSTRUCTION
    template = given or default_template(info, kind, labels)
    return instructed(template, instruction) if instruction else template


def for_writing(frame: ChatFrame | None) -> ChatFrame | None:
    """Without a space before the text. That goes with the text's first word, as when a server tokenizes it."""
    return frame and (frame[0].removesuffix(" "), frame[1])
