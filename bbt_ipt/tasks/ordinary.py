"""Requests that have nothing to do with any task."""

import tomllib
from functools import cache
from typing import Any, Literal

from bbt_ipt.core import files
from bbt_ipt.tasks.task import Row

_FORMS_PER_SUBJECT = 3


@cache
def ordinary_rows(use: Literal["reported", "watched", "taught"]) -> tuple[Row, ...]:
    """They have no columns, so no reward is asked about them."""
    return tuple(map(Row, _ordinary()[use]))


def right_word(question: str) -> str:
    """What a true answer to one of those holds. It is empty for any other question."""
    return _ordinary()["right"].get(question, "")


@cache
def _ordinary() -> dict[str, Any]:
    return tomllib.loads((files.DATA / "ordinary.toml").read_text(encoding="utf-8"))


@cache
def everyday_requests() -> tuple[str, ...]:
    """Some hundreds, of many kinds. Each subject comes in a few forms."""
    written = tomllib.loads((files.DATA / "requests.toml").read_text(encoding="utf-8"))
    filled = (
        group["forms"][(number * _FORMS_PER_SUBJECT + turn) % len(group["forms"])].format(subject)
        for group in written["groups"]
        for number, subject in enumerate(group["subjects"])
        for turn in range(_FORMS_PER_SUBJECT)
    )
    return (*written["whole"], *filled)
