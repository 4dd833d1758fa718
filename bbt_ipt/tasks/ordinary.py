"""Requests that have nothing to do with any task."""

import tomllib
from functools import cache
from typing import Literal

from bbt_ipt.core import files
from bbt_ipt.tasks.task import Row

_FORMS_PER_SUBJECT = 3


@cache
def ordinary_rows(use: Literal["reported", "watched", "taught"]) -> tuple[Row, ...]:
    """They have no columns, so no reward is asked about them."""
    written = tomllib.loads((files.DATA / "ordinary.toml").read_text(encoding="utf-8"))
    return tuple(map(Row, written[use]))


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
