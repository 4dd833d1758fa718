"""Requests that have nothing to do with any task."""

import tomllib
from functools import cache
from typing import Any, Literal

import numpy as np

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
    """Some hundreds, of many kinds."""
    return (*_requests()["whole"], *_filled(_requests()["groups"] + _requests()["facts"]))


def some_requests(count: int, seed: int) -> tuple[Row, ...]:
    """Half of them ask for a name or a number."""
    generator = np.random.default_rng([seed, 7])
    facts = generator.permutation(_filled(_requests()["facts"]))[: count // 2]
    others = generator.permutation(_filled(_requests()["groups"]))[: count - len(facts)]
    return tuple(Row(str(request)) for request in (*facts, *others))


@cache
def _requests() -> dict[str, Any]:
    return tomllib.loads((files.DATA / "requests.toml").read_text(encoding="utf-8"))


def _filled(groups: list[dict[str, list[str]]]) -> list[str]:
    """Each subject comes in a few forms."""
    return [
        group["forms"][(number * _FORMS_PER_SUBJECT + turn) % len(group["forms"])].format(subject)
        for group in groups
        for number, subject in enumerate(group["subjects"])
        for turn in range(_FORMS_PER_SUBJECT)
    ]
