"""What the gym holds: where each task comes from, whose work it is, and the checksum of the result."""

import tomllib
from functools import cache
from typing import Any

from bbt_ipt.core.files import DATA
from bbt_ipt.core.records import Kind
from bbt_ipt.core.validation import Validated


class Source(Validated):
    repository: str
    """OWNER/NAME on GitHub."""
    commit: str


class Entry(Validated):
    source: str
    credit: str
    checksum: str
    reader: str
    arguments: dict[str, Any] = {}
    kind: Kind = "classification"
    metric: str = ""
    category: str = ""
    tested_elsewhere: list[int] = []
    """Rows of the pool, by number, whose text is a test row of some task."""


class Catalogue(Validated):
    sources: dict[str, Source]
    tasks: dict[str, Entry]
    large: dict[str, Entry]
    splits: dict[str, dict[str, list[str]]]


@cache
def catalogue() -> Catalogue:
    return Catalogue.model_validate(tomllib.loads((DATA / "gym.toml").read_text(encoding="utf-8")))
