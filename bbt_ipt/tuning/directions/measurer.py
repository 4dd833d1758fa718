"""Has a backend measure directions from a task's rows, and makes subspaces of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.measuring import AtRandom, FromContext, FromContrast, FromErrors, Measurement
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.records import Example, Inputs, Turn
from bbt_ipt.subspaces.lora import LoraSubspace
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.predictors import generate

CONTEXT_GROUPS = 5
ERROR_GROUPS = 3
MOST_MEASURED_DIM = CONTEXT_GROUPS + 2 * ERROR_GROUPS
"""In one round of a reward's search."""
_OPENING_ROWS = 12
_OPENING_CHARACTERS = 1600
_CHAINED_ROWS = 32
_CHAINED_CHARACTERS = 3200
_LISTED_CHARACTERS = 48
_PROMPTS_RANK = 64
_SCALING_ROWS = 16


class Measurer:
    def __init__(self, backend: Backend, meter: Meter, seed: int) -> None:
        self._backend = backend
        self._meter = meter
        self._seed = seed
        self._untuned = Prompts.none(backend.info.hidden_size)

    def demonstrations(self, rows: FramedRows, at: Adaptation | None = None) -> LoraSubspace:
        """What solved rows in front do. The teacher never sees a row's own answer, or it would only copy that."""
        taught = tuple(map(_after, _demonstrated(rows.rows), rows.inputs.examples))
        return self._context(rows.inputs, FromContext(taught), at)

    def listed_demonstrations(self, rows: FramedRows) -> LoraSubspace:
        """The same, with the solved rows as one list. A chat model often sees a rule there that it misses in turns."""
        # A list goes on where an answer must stop, so the teacher has no say in the last token.
        plain = tuple(replace(example, is_unfinished=True) for example in rows.inputs.examples)
        taught = tuple(map(_in_a_list, _demonstrated(rows.rows), plain))
        return self._context(replace(rows.inputs, examples=plain), FromContext(taught, is_reworded=True))

    def wish(self, rows: FramedRows, wish: str) -> LoraSubspace:
        """What the wish, said after each request, does to the answers that the model then gives."""
        told = with_wish(rows, wish)
        (answers,) = generate(self._backend, replace(self._untuned, approximate=True), told)
        self._meter.charge(answers=len(rows))

        def answered(side: FramedRows) -> tuple[Example, ...]:
            pairs = zip(side.inputs.examples, answers, strict=True)
            return tuple(replace(one, answers=(answer.text,), is_unfinished=answer.cut) for one, answer in pairs)

        return self._context(replace(rows.inputs, examples=answered(rows)), FromContext(answered(told)))

    def system_prompt(self, rows: FramedRows, groups: int) -> LoraSubspace:
        """What the rows' `teacher_prompt` does."""
        taught = tuple(example.as_the_teacher_reads() for example in rows.inputs.examples)
        return self._context(rows.inputs, FromContext(taught, _PROMPTS_RANK), groups=groups)

    def errors(self, rows: FramedRows, at: Adaptation | None, originals: Sequence[str] = ()) -> LoraSubspace:
        """What would make the rows' answers likelier than under that candidate. They may be rewritten `originals`."""
        self._meter.charge(forward=2 * len(rows))
        pairs = zip(rows.inputs.examples, originals, strict=bool(originals))
        wanted = FromErrors(tuple(replace(example, answers=(original,)) for example, original in pairs))
        directions = self._measure(at or self._untuned, rows.inputs, wanted)
        return LoraSubspace.measured(self._backend.info, directions, ERROR_GROUPS)

    def contrast(self, better: FramedRows, worse: FramedRows, at: Adaptation) -> LoraSubspace | None:
        """The words that tell the better answers from the worse ones, if any do."""
        self._meter.charge(forward=4 * len(better))
        directions = self._measure(at, better.inputs, FromContrast(worse.inputs.examples))
        return LoraSubspace.measured(self._backend.info, directions, 1) if directions else None

    def random(self, rows: FramedRows, dim: int) -> LoraSubspace:
        some = rows.inputs.examples[:_SCALING_ROWS]
        examples = tuple(replace(row, answers=row.answers[:1] or (row.text,)) for row in some)
        inputs = replace(rows.inputs, kind="generation", examples=examples)
        directions = self._measure(self._untuned, inputs, AtRandom(self._seed))
        return LoraSubspace.random(self._backend.info, directions, dim=dim, seed=self._seed)

    def _context(
        self, plain: Inputs, wanted: FromContext, at: Adaptation | None = None, groups: int = CONTEXT_GROUPS
    ) -> LoraSubspace:
        self._meter.charge(forward=2 * len(plain))
        return LoraSubspace.measured(self._backend.info, self._measure(at or self._untuned, plain, wanted), groups)

    def _measure(self, at: Adaptation, inputs: Inputs, wanted: Measurement) -> Arrays:
        return self._backend.measure(replace(at, approximate=True), inputs, wanted)


def with_wish(rows: FramedRows, wish: str) -> FramedRows:
    return replace(rows, rows=tuple(row._replace(text=f"{row.text}\n\n{wish}") for row in rows.rows))


def _demonstrated(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """For each row, those that stand before it. Rows form chains, so that one pass reads a whole chain."""
    first = 0
    while first < len(rows):
        chain = _some(rows[first:], min(_CHAINED_ROWS, -(-len(rows) // 2)), _CHAINED_CHARACTERS)
        stop = first + len(chain)
        # A lone row has only itself to be shown.
        others = [*rows[stop : stop + _OPENING_ROWS], *rows[: min(first, _OPENING_ROWS)]] or chain
        opening = _some(others, _OPENING_ROWS, _OPENING_CHARACTERS)
        yield from ([*opening, *chain[:place]] for place in range(len(chain)))
        first = stop


def _some(rows: Sequence[Row], most: int, characters: int) -> Sequence[Row]:
    sizes = accumulate(len(row.text) + len(row.outputs[0]) for row in rows[:most])
    return rows[: max(1, sum(size <= characters for size in sizes))]


def as_turns(solved: Iterable[Row]) -> tuple[Turn, ...]:
    return tuple(turn for row in solved for turn in (("user", row.text), ("assistant", row.begun + row.outputs[0])))


def _after(solved: Sequence[Row], example: Example) -> Example:
    return replace(example, earlier=after_the_system_prompt(as_turns(solved), example.earlier))


def can_be_listed(rows: FramedRows) -> bool:
    """Only short and plain pairs make a list that a model reads well."""
    pairs = [row.text + row.outputs[0] for row in rows.rows]
    are_short = fmean(map(len, pairs)) <= _LISTED_CHARACTERS and not any("\n" in pair for pair in pairs)
    are_plain = not any(row.begun or row.thought or len(row.earlier) > 1 for row in rows.rows)
    return are_short and are_plain and rows.framing.chat_frame is not None


def _in_a_list(solved: Sequence[Row], example: Example) -> Example:
    entries = [f"{row.text} ->\n{row.outputs[0]}" for row in solved]
    begun = "\n\n".join([*entries, f"{example.text} ->"])
    return replace(example, text="Give examples.", begun=begun, answers=(f"\n{example.answers[0]}",))


def after_the_system_prompt(added: tuple[Turn, ...], earlier: tuple[Turn, ...]) -> tuple[Turn, ...]:
    place = int(bool(earlier) and earlier[0][0] == "system")
    return (*earlier[:place], *added, *earlier[place:])
