"""The thought that a reasoning model writes before its answer."""

OPENING = "<think>"
CLOSING = "</think>"


def split_thought(answer: str) -> tuple[str, str]:
    """The thought that the answer begins with, if any, and what it then says."""
    if not answer.lstrip().startswith(OPENING) or CLOSING not in answer:
        return "", answer
    thought, _, said = answer.partition(CLOSING)
    return thought.strip().removeprefix(OPENING).strip(), said.lstrip()
