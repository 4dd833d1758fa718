"""A system prompt, cut into the facts and rules that can each be asked about."""

import re

from bbt_ipt.measures.content import sentences, telling_words

MOST_STATEMENTS = 60
_MOST_CHARACTERS = 400
_MARKS = re.compile(r"^\s*(?:[-*•>]+|\d+[.)])\s+")


def statements_of(prompt: str) -> list[str]:
    """Headings are left out. Past the limit, neighbouring sentences go together."""
    lines = (_MARKS.sub("", line).strip() for line in prompt.splitlines() if not line.lstrip().startswith("#"))
    parts = (
        part.strip() for line in lines for sentence in sentences(line) for part in re.split("(?<=[。！？])", sentence)
    )
    found = list(dict.fromkeys(part for part in parts if telling_words(part) and not part.endswith(":")))
    together = max(1, -(-len(found) // MOST_STATEMENTS))
    groups = (" ".join(found[first : first + together]) for first in range(0, len(found), together))
    return [group[: _MOST_CHARACTERS * together] for group in groups] or [prompt.strip()[:_MOST_CHARACTERS]]
