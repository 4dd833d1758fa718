"""The usual wishes, as rewards that need no code. Each gives 1 for an answer that meets it."""

import json
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import regex

from bbt_ipt.core.errors import BbtIptError, first_line, listed
from bbt_ipt.measures.json_answers import parsed
from bbt_ipt.measures.metrics import measure
from bbt_ipt.tasks.cells import as_answer

Check = Callable[[str, dict[str, Any]], float | None]
"""Of one answer, and its row's other columns."""
_NEAR_MISS = 0.5
"""The most that an answer gets which only comes close, so that a search has a slope to follow."""


seconds_to_match: ContextVar[float | None] = ContextVar("seconds_to_match", default=None)


def _finds(pattern: str, text: str, flags: int = 0) -> bool:
    """Unlike Python's own, this engine can be stopped from any thread. It raises TimeoutError then."""
    return bool(regex.search(pattern, text, flags, timeout=seconds_to_match.get(), concurrent=True))


def _json() -> Check:
    return lambda answer, row: float(parsed(answer) is not None)


def _schema(file: str) -> Check:
    import jsonschema
    import referencing

    schema = json.loads(Path(file).read_text(encoding="utf-8-sig"))
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(error.message) from error

    def fits_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
        if isinstance(value, str) and not _finds(pattern, value):
            yield jsonschema.ValidationError(pattern)

    kind = jsonschema.validators.extend(kind, {"pattern": fits_pattern})
    validator = kind(schema, registry=referencing.Registry())  # an empty one, so that no $ref is ever fetched

    def check(answer: str, row: dict[str, Any]) -> float:
        value = parsed(answer)
        if value is None:
            return 0.0
        errors = sum(1 for _ in validator.iter_errors(value))
        return _NEAR_MISS / errors if errors else 1.0

    return check


def _regex(pattern: str) -> Check:
    re.compile(pattern)  # it must be one that Python knows
    return lambda answer, row: float(_finds(pattern, answer, regex.DOTALL))


def _most_words(most: str) -> Check:
    limit = int(most)
    if limit < 1:
        raise ValueError("it is under 1")
    return lambda answer, row: 1.0 if (count := len(answer.split())) <= limit else _NEAR_MISS * limit / count


def _having(words: str, wanted: bool) -> Check:
    patterns = [rf"(?<!\w){re.escape(word.strip())}(?!\w)" for word in words.split(",") if word.strip()]
    if not patterns:
        raise ValueError("it names no word")

    def check(answer: str, row: dict[str, Any]) -> float:
        met = sum(bool(re.search(pattern, answer, re.IGNORECASE)) == wanted for pattern in patterns) / len(patterns)
        return 1.0 if met == 1 else _NEAR_MISS * met

    return check


def _agreement(column: str) -> Check:
    def check(answer: str, row: dict[str, Any]) -> float | None:
        if column not in row:
            raise BbtIptError(f"The reward matches={column} finds no such column among {listed(row) or 'none'}.")
        cell = row[column]
        references = list(
            filter(None, (as_answer(one, column) for one in (cell if isinstance(cell, list) else [cell])))
        )
        return measure("token_f1", [answer], [references]) / 100 if references else None

    return check


BUILT_IN: dict[str, tuple[str, Callable[..., Check]]] = {
    "json": ("", _json),
    "schema": ("FILE", _schema),
    "regex": ("PATTERN", _regex),
    "max-words": ("N", _most_words),
    "require": ("WORD,...", lambda words: _having(words, True)),
    "ban": ("WORD,...", lambda words: _having(words, False)),
    "matches": ("COLUMN", _agreement),
}
"""By name: what its value is, and what makes its check."""


def is_built_in(named: str) -> bool:
    return named.partition("=")[0] in BUILT_IN


def built_in(named: str) -> Check:
    name, _, value = named.partition("=")
    forms = {name: f"{name}={takes}".rstrip("=") for name, (takes, _) in BUILT_IN.items()}
    if name not in BUILT_IN:
        raise BbtIptError(
            f"--reward {named} is not known. Give FILE.py:FUNCTION, or one of {', '.join(forms.values())}."
        )
    takes, make = BUILT_IN[name]
    if bool(takes) != bool(value):
        raise BbtIptError(f"--reward {named} is not whole. Write {forms[name]}.")
    try:
        return make(value) if takes else make()
    except (OSError, ValueError, TypeError, re.error) as error:
        raise BbtIptError(f"--reward {named} can't be used ({first_line(error)}). Write {forms[name]}.") from error
