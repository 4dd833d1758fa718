"""Has a backend measure directions from a task's rows, and makes subspaces of them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Example, Inputs, Turn
from bbt_ipt.subspaces.lora import LoraSubspace
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.predictors import generate

_CONTEXT_GROUPS, _ERROR_GROUPS = 5, 3
MOST_MEASURED_DIM = _CONTEXT_GROUPS + _ERROR_GROUPS
"""At one time."""
_MOST_DEMONSTRATIONS, _DEMONSTRATED_CHARACTERS = 8, 2400
_SCALING_ROWS = 16


class Measurer:
    def __init__(self, backend: Backend, meter: Meter, seed: int) -> None:
        self._backend, self._meter, self._seed = backend, meter, seed
        self._untuned = Prompts.none(backend.info.hidden_size)

    def demonstrations(self, rows: FramedRows, at: Adaptation | None = None) -> LoraSubspace:
        """What solved rows in front do. A row is among its own, so that this teacher is nearly always right."""
        groups, left = [], rows.rows
        while left:
            groups.append(_some(left, math.ceil(len(left) / math.ceil(len(left) / _MOST_DEMONSTRATIONS))))
            left = left[len(groups[-1]) :]
        solved = (group for group in groups for _ in group)
        return self._context(rows.inputs, list(map(_after, solved, rows.inputs.examples)), at)

    def wish(self, rows: FramedRows, wish: str) -> LoraSubspace:
        """What the wish, said after each request, does to the answers that the model then gives."""
        told = with_wish(rows, wish)
        (answers,) = generate(self._backend, replace(self._untuned, approximate=True), told)
        self._meter.charge(answers=len(rows))
        plain, taught = (
            [
                replace(example, answers=(answer.text,))
                for example, answer in zip(side.inputs.examples, answers, strict=True)
            ]
            for side in (rows, told)
        )
        return self._context(replace(rows.inputs, examples=tuple(plain)), taught)

    def errors(self, rows: FramedRows, at: Adaptation | None) -> LoraSubspace:
        """What would make the rows' answers likelier than they are under that candidate."""
        self._meter.charge(forward=2 * len(rows))
        return LoraSubspace.measured(
            self._backend.info, self._measure(at or self._untuned, rows.inputs, "errors"), _ERROR_GROUPS
        )

    def contrast(self, better: FramedRows, worse: FramedRows, at: Adaptation) -> LoraSubspace | None:
        """The words that tell the better answers from the worse ones, if any do."""
        self._meter.charge(forward=4 * len(better))
        directions = self._measure(at, replace(better, rows=better.rows + worse.rows).inputs, "contrast")
        return LoraSubspace.measured(self._backend.info, directions, 1) if directions else None

    def random(self, rows: FramedRows, dim: int) -> LoraSubspace:
        examples = (
            replace(row, answers=row.answers[:1] or (row.text,)) for row in rows.inputs.examples[:_SCALING_ROWS]
        )
        directions = self._measure(
            self._untuned, replace(rows.inputs, kind="generation", examples=tuple(examples)), "random"
        )
        return LoraSubspace.random(self._backend.info, directions, dim=dim, seed=self._seed)

    def _context(self, plain: Inputs, taught: list[Example], at: Adaptation | None = None) -> LoraSubspace:
        self._meter.charge(forward=2 * len(plain))
        directions = self._measure(at or self._untuned, replace(plain, examples=(*plain.examples, *taught)), "context")
        return LoraSubspace.measured(self._backend.info, directions, _CONTEXT_GROUPS)

    def _measure(self, at: Adaptation, inputs: Inputs, what: str) -> dict:
        with track(f"Measuring directions ({what})"):
            return self._backend.measure(replace(at, approximate=True), inputs, what, self._seed)


def with_wish(rows: FramedRows, wish: str) -> FramedRows:
    return replace(rows, rows=tuple(row._replace(text=f"{row.text}\n\n{wish}") for row in rows.rows))


def _some(rows: tuple[Row, ...], most: int) -> tuple[Row, ...]:
    sizes = accumulate(len(row.text) + len(row.outputs[0]) for row in rows[:most])
    return rows[: max(1, sum(size <= _DEMONSTRATED_CHARACTERS for size in sizes))]


def as_turns(solved: Iterable[Row]) -> tuple[Turn, ...]:
    return tuple(turn for row in solved for turn in (("user", row.text), ("assistant", row.outputs[0])))


def _after(solved: tuple[Row, ...], example: Example) -> Example:
    return replace(example, earlier=after_the_system_prompt(as_turns(solved), example.earlier))


def after_the_system_prompt(added: tuple[Turn, ...], earlier: tuple[Turn, ...]) -> tuple[Turn, ...]:
    place = int(bool(earlier) and earlier[0][0] == "system")
    return (*earlier[:place], *added, *earlier[place:])
