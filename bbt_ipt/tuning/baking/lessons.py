"""The rows that a system prompt is baked from: questions, each with the prompted model's answer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Framing, Turn
from bbt_ipt.tasks.task import FramedRows, Row, Task
from bbt_ipt.tuning.baking.lines import is_a_rule, stated_words
from bbt_ipt.tuning.baking.questions import QuestionWriter, passages_for, wordings_for
from bbt_ipt.tuning.baking.statements import statements_of
from bbt_ipt.tuning.predictors import ROWS_AT_ONCE, generate

ANSWER_TOKENS = 48
"""Of the teacher's answers, unless `--max-new-tokens` is given."""
_ORDINARY_REQUESTS = 20
OTHER_QUESTIONS = _ORDINARY_REQUESTS + 32
"""About how many are neither about one line of the prompt, nor passages."""
HELD_BACK = 6
"""For the search, for the choice, and of the test's other questions: so many each."""
_SHARE_IN_CONVERSATIONS = 0.6
_TURNS = 4
_STATING_ROWS = 4
_ROOM_FOR_AN_EXCHANGE = 128
_CHARACTERS_SPELLED_AT_ONCE = 4000


class Lessons(NamedTuple):
    weighing: tuple[Row, ...]
    measuring: tuple[Row, ...]
    dev: tuple[Row, ...]
    test: tuple[Row, ...]
    probes: dict[str, Row]
    """For each statement of the prompt, a question about it."""


def tokens_of(backend: Backend, prompt: str) -> int:
    size = _CHARACTERS_SPELLED_AT_ONCE
    return sum(backend.spell([prompt[first : first + size] for first in range(0, len(prompt), size)]).tokens)


def check_can_bake(backend: Backend, prompt: str) -> None:
    info = backend.info
    if not info.chat:
        raise BbtIptError(f"{info.name} has no chat template, so it takes no system prompt. Give a chat --model.")
    tokens = tokens_of(backend, prompt)
    if info.context_tokens and tokens + _ROOM_FOR_AN_EXCHANGE > info.context_tokens:
        raise BbtIptError(
            f"The prompt has {tokens:,} tokens, and with a question and its answer it must fit the context of "
            f"{info.name}, which is {info.context_tokens:,} tokens. Shorten it, or give another --model."
        )


def write_lessons(backend: Backend, task: Task, framing: Framing, meter: Meter, seed: int) -> Lessons:
    """The task's own rows are the user's questions, if any."""
    writer = QuestionWriter(backend, framing, meter, seed)
    statements = statements_of(task.prompt)
    questions = writer.about_each(statements, wordings_for(task.prompt))
    wordings = [list(map(Row, of_a_line)) for of_a_line in questions]
    requests = writer.about_the_whole(task.prompt) + writer.ordinary(_ORDINARY_REQUESTS) + passages_for(task.prompt)
    others = [*task.pool, *map(Row, requests)]
    asked = list(dict.fromkeys([*chain(*wordings), *others, *task.test]))
    answered = dict(zip(asked, answered_by_the_teacher(backend, task.prompt, framing, asked), strict=True))
    meter.charge(forward=len(asked))

    of_lines = [[answered[row] for row in wording] for wording in wordings]
    probes, needed = _probes(statements, of_lines)
    generator = np.random.default_rng([seed, 6])
    spare = _shuffled([answered[row] for row in others if answered[row] not in needed], generator)
    unseen = [row for row in probes.values() if row not in needed]
    test = [answered[row] for row in task.test] or list(dict.fromkeys([*unseen, *spare[:HELD_BACK]]))
    pool = _shuffled([row for row in answered.values() if row not in test and row not in unseen], generator)
    held_back = [row for row in pool if row not in needed][: 2 * HELD_BACK]
    measuring = [row for row in pool if row not in held_back]
    for line, rows in zip(statements, of_lines, strict=True):
        better = _better_answered(line, [row for row in rows if row in measuring])
        measuring = [better.get(row, row) for row in measuring]
    return Lessons(
        weighing=tuple(held_back[::2]),
        measuring=_with_conversations(measuring),
        dev=tuple(held_back[1::2]),
        test=tuple(test),
        probes=probes,
    )


def _probes(statements: Sequence[str], wordings: Sequence[Sequence[Row]]) -> tuple[dict[str, Row], set[Row]]:
    """For each statement, the question to check it by; and the rows that the fit can't do without.

    A question that makes the teacher state the line is the best check. If there is only one, the fit needs it too.
    """
    probes = {}
    needed = set[Row]()
    for line, rows in zip(statements, wordings, strict=True):
        stating = [row for row in rows if stated_words(line, row.text, row.outputs[0])]
        if rows:
            probes[line] = (stating or rows)[0]
            needed.update(stating[1:_STATING_ROWS] or stating)
    return probes, needed


def _better_answered(line: str, rows: Sequence[Row]) -> dict[Row, Row]:
    """The questions to which the teacher failed to give this fact, each with its best answer to another wording."""
    stated = {row: len(stated_words(line, "", row.outputs[0])) for row in rows}
    if is_a_rule(line) or not any(stated.values()):
        return {}
    best = max(rows, key=lambda row: (stated[row], -len(row.outputs[0])))
    return {row: best._replace(text=row.text) for row in rows if not stated[row]}


def answered_by_the_teacher(backend: Backend, prompt: str, framing: Framing, rows: Sequence[Row]) -> list[Row]:
    prompted = FramedRows(replace(framing, system=prompt), tuple(rows))
    untuned = Prompts.none(backend.info.hidden_size)
    answered: list[Row] = []
    with track("Answering with the prompt", len(rows)) as update:
        for some in prompted.chunks(ROWS_AT_ONCE):
            for row, answer in zip(some.rows, generate(backend, untuned, some)[0], strict=True):
                answered.append(row._replace(outputs=(answer.text,), is_unfinished=answer.cut, teacher_prompt=prompt))
            update(len(answered), "")
    return answered


def _shuffled(rows: Sequence[Row], generator: np.random.Generator) -> list[Row]:
    distinct = list(dict.fromkeys(rows))
    return [distinct[number] for number in generator.permutation(len(distinct))]


def _with_conversations(rows: Sequence[Row]) -> tuple[Row, ...]:
    """Some exchanges follow one another, so that the prompt still holds in later turns. They take no new answers,
    since the student is fitted to the teacher's states along any text."""
    first_joined = round(len(rows) * (1 - _SHARE_IN_CONVERSATIONS))
    lessons = list(rows[:first_joined])
    earlier: tuple[Turn, ...] = ()
    for row in rows[first_joined:]:
        lessons.append(row if row.earlier else row._replace(earlier=earlier))
        if not row.earlier:
            earlier += (("user", row.text), ("assistant", row.outputs[0]))
        if len(earlier) == 2 * _TURNS:
            earlier = ()
    return tuple(lessons)
