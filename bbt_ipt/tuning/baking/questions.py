"""Has the model write the questions that its system prompt is there for."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Framing
from bbt_ipt.tasks.ordinary import everyday_requests, ordinary_rows
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.baking.statements import statements_of
from bbt_ipt.tuning.predictors import generate

_QUESTION_TOKENS = 24
_TEMPERATURE_FOR_LINES = 0.3
_TEMPERATURE_FOR_REQUESTS = 0.7
_QUESTIONS_ABOUT_LINES = 90
_FEWEST_WORDINGS = 2
_USUAL_PASSAGES = 6
_ABOUT_A_TEXT = re.compile(r"(?i)\b(?:input|text|content|document|passage|article)s?\b")
_MENTIONS_OF_A_TEXT = 3


@cache
def _written() -> dict[str, Any]:
    return tomllib.loads((files.DATA / "questioning.toml").read_text(encoding="utf-8"))


def _works_on_texts(prompt: str) -> bool:
    """Such a prompt has steps in place of facts, and its users send texts in place of questions."""
    return len(_ABOUT_A_TEXT.findall(prompt)) >= _MENTIONS_OF_A_TEXT


def wordings_for(prompt: str) -> int:
    """How many questions each of its statements gets."""
    if _works_on_texts(prompt):
        return _FEWEST_WORDINGS
    affordable = _QUESTIONS_ABOUT_LINES // len(statements_of(prompt))
    return int(np.clip(affordable, _FEWEST_WORDINGS, len(_written()["openings"])))


def passages_for(prompt: str) -> list[str]:
    return _written()["passages"][: None if _works_on_texts(prompt) else _USUAL_PASSAGES]


class QuestionWriter:
    def __init__(self, backend: Backend, framing: Framing, meter: Meter, seed: int) -> None:
        self._backend = backend
        self._framing = replace(framing, max_new_tokens=_QUESTION_TOKENS)
        self._meter = meter
        self._seed = seed

    def about_each(self, statements: Sequence[str], wordings: int) -> list[list[str]]:
        """For each statement, a question in that many wordings."""
        form = _written()["about_a_line"]
        shown = tuple(
            turn for note, asked in _written()["shown"] for turn in (("user", form.format(note)), ("assistant", asked))
        )
        openings = _written()["openings"][:wordings]
        setting = (("system", _written()["setting"].format(statements[0])),)
        # The same context would be answered alike, so an opening that comes again has the examples in another order.
        orders = [
            shown if opening not in openings[:turn] else shown[6:] + shown[:6] for turn, opening in enumerate(openings)
        ]
        rows = [
            Row(form.format(statement), earlier=setting + examples, begun=opening)
            for statement in statements
            for opening, examples in zip(openings, orders, strict=True)
        ]
        questions = self._write("Writing questions about each line", rows, _TEMPERATURE_FOR_LINES)
        by_statement = (questions[first : first + len(openings)] for first in range(0, len(rows), len(openings)))
        return [list(dict.fromkeys(filter(None, worded))) for worded in by_statement]

    def about_the_whole(self, prompt: str) -> list[str]:
        """What users of such an assistant might send."""
        asked = _written()["about_the_prompt"].format(prompt)
        rows = [Row(asked, begun=opening) for opening in _written()["messages"]]
        return list(filter(None, self._write("Writing requests", rows, _TEMPERATURE_FOR_REQUESTS)))

    def ordinary(self, count: int) -> list[str]:
        """They have nothing to do with the prompt. They show its rules at work, and hold the rest still."""
        drawn = np.random.default_rng([self._seed, 5]).choice(everyday_requests(), count, replace=False)
        facts = [row.text for row in ordinary_rows("taught")]
        return [*_written()["always"], *facts, *map(str, drawn)]

    def _write(self, description: str, rows: Sequence[Row], temperature: float) -> list[str]:
        untuned = replace(Prompts.none(self._backend.info.hidden_size), approximate=True)
        questions = {}
        with track(description):
            for earlier in dict.fromkeys(row.earlier for row in rows):  # rows that begin alike share that part
                alike = FramedRows(self._framing, tuple(row for row in rows if row.earlier == earlier))
                (answers,) = generate(self._backend, untuned, alike, temperature, self._seed)
                for row, answer in zip(alike.rows, answers, strict=True):
                    questions[row] = _first_question(row.begun + (answer.as_written or answer.text))
        self._meter.charge(forward=len(rows))
        return [questions[row] for row in rows]


def _first_question(written: str) -> str:
    """The model may go on to answer it."""
    line = written.strip().partition("\n")[0].strip('" ')
    question, mark, _ = line.partition("?")
    return question + mark
