"""Answers that are JSON are compared as JSON: the order of keys and the spacing don't count, and every value does."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from bbt_ipt.core.thoughts import split_thought
from bbt_ipt.core.validation import Validated

_SHOWN_MISTAKES = 5
_SHOWN_CHARACTERS = 60
_MOST_FIELDS = 50
_SHARE_OF_RECORDS = 0.9
_ABSENT = "nothing"


class Mistake(Validated):
    field: str
    rows: int
    wanted: str
    given: str
    """These two are from the first such row."""


class JsonScores(Validated):
    """Shares of the rows, from 0 to 100."""

    valid: float
    whole: float
    fields: dict[str, float]
    """Of the rows that have the field, in the reference or in the answer."""
    mistakes: list[Mistake]
    """The commonest first."""

    def lines(self) -> list[str]:
        lines = [f"{self.valid:.0f}% of the answers are valid JSON, and {self.whole:.0f}% are wholly right."]
        if self.fields:
            shares = ", ".join(f"{name} {share:.0f}%" for name, share in self.fields.items())
            lines.append(f"Right by field: {shares}.")
        if self.mistakes:
            each = (f"{one.field} in {one.rows} ({one.given} for {one.wanted})" for one in self.mistakes)
            lines.append(f"The commonest mistakes, by rows: {'; '.join(each)}.")
        return lines


def parsed(text: str) -> dict | list | None:
    """An object or a list. A bare number or string is valid JSON too, but is never what is meant."""
    try:
        value = json.loads(text, parse_constant=int, parse_float=_number)  # int refuses NaN
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def are_records(accepted: Sequence[Sequence[str]]) -> bool:
    """Whether nearly all of these references are JSON."""
    records = sum(parsed(split_thought(answers[0])[1]) is not None for answers in accepted)
    return records >= _SHARE_OF_RECORDS * len(accepted)


def _number(written: str) -> float:
    number = float(written)
    return int(number) if number.is_integer() else number


def _spelled(value: Any) -> str:
    """Equal values are spelled alike. Python's own comparison would take true for 1."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def is_same_json(answer: str, reference: str) -> bool:
    wanted = parsed(reference)
    return answer == reference if wanted is None else _spelled(parsed(answer)) == _spelled(wanted)


def _fields(value: Any, path: str = "") -> dict[str, str]:
    """Nested objects give names such as "address.city". A list counts as one value."""
    if not isinstance(value, dict) or (path and not value):
        return {path: _spelled(value)} if path else {}
    prefix = f"{path}." if path else ""
    return {name: text for key, inner in value.items() for name, text in _fields(inner, prefix + key).items()}


def json_scores(answers: Sequence[str], accepted: Sequence[Sequence[str]]) -> JsonScores:
    occurs = Counter[str]()
    wrong = Counter[str]()
    first_mistakes: dict[str, tuple[str, str]] = {}
    whole = 0
    for answer, written in zip(answers, accepted, strict=True):
        references = [split_thought(one)[1] for one in written]
        reference = next((one for one in references if is_same_json(answer, one)), references[0])
        whole += is_same_json(answer, reference)
        wanted = _fields(parsed(reference))
        given = _fields(parsed(answer))
        for name in wanted | given:
            occurs[name] += 1
            if wanted.get(name) != given.get(name):
                wrong[name] += 1
                first_mistakes.setdefault(name, (wanted.get(name, _ABSENT), given.get(name, _ABSENT)))
    mistakes = []
    for name, rows in wrong.most_common(_SHOWN_MISTAKES):
        wanted_value, given_value = (value[:_SHOWN_CHARACTERS] for value in first_mistakes[name])
        mistakes.append(Mistake(field=name, rows=rows, wanted=wanted_value, given=given_value))
    return JsonScores(
        valid=100 * sum(parsed(answer) is not None for answer in answers) / len(answers),
        whole=100 * whole / len(answers),
        fields={name: 100 * (1 - wrong[name] / rows) for name, rows in occurs.most_common(_MOST_FIELDS)},
        mistakes=mistakes,
    )
