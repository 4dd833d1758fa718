"""Generates answers in one batch, which finished answers leave and waiting ones join.

All candidates share the model's weights, so a step is one large product and a thin one, whatever the population.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.key_values import KeyValues
from bbt_ipt.models.memory import TokenBudget
from bbt_ipt.models.paths.causal import CausalPath, Heads, Prefix
from bbt_ipt.models.paths.packing import Trees, by_head, id_tensor
from bbt_ipt.models.picking import Answer, pick_tokens
from bbt_ipt.models.tokenizing import Ids

Acting = Callable[[Adaptation], AbstractContextManager[Tensor]]
"""Puts some candidates in force, and yields their soft prompts."""
_USUAL_ANSWER_TOKENS = 48
_BUDGET_TOKENS_PER_SLOT = 12
_UNITS_PER_BATCH = 4
_PREFIXES_PER_CACHE = 64
"""A prefix that takes more of the cache than this allows is kept once, which makes attention a little slower."""


class _Unit(NamedTuple):
    """Answers that are read together: each of the candidates on the same contexts, one candidate after another."""

    candidates: range
    answers: list[Answer]


class Decoder:
    def __init__(
        self,
        path: CausalPath,
        candidates: Adaptation,
        acting: Acting,
        stops: Collection[int],
        budget: TokenBudget,
        shared: Ids = (),
    ) -> None:
        """Every context must begin with `shared`, and be longer."""
        self._path = path
        self._candidates = candidates
        self._acting = acting
        self._stops = stops
        self._shared = shared
        self._batch_tokens = budget.tokens
        self._most_slots = max(1, budget.tokens // _BUDGET_TOKENS_PER_SLOT)
        self._waiting: deque[_Unit] = deque()
        self._active: list[Answer] = []
        self._prefixes: dict[range, Prefix] = {}
        is_long = len(shared) * _PREFIXES_PER_CACHE > budget.cached_tokens
        common = self._prefix(range(1)) if is_long and len(candidates) == 1 else None
        self._cache = KeyValues(budget.cached_tokens, common)

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._active)

    def add(self, answer: Answer) -> None:
        self._waiting.append(_Unit(range(answer.candidate, answer.candidate + 1), [answer]))

    def add_all(self, rows: Sequence[Encoded], answers: Sequence[Sequence[Answer]]) -> None:
        """[K][N]: every candidate's answer to every row."""
        everyone = range(len(self._candidates))
        slots = min(self._slots_for(answers[0]), len(rows) * len(everyone))
        least_size = -(-self._batch_tokens // max(1, slots // _UNITS_PER_BATCH))
        sizes = [max(len(row.context) - len(self._shared), least_size) for row in rows]
        at_once = max(1, self._batch_tokens // (sum(sizes) + len(self._shared) // 2))
        groups = self._path.group(rows, sizes, self._batch_tokens)
        for first in everyone[::at_once]:  # units in a row with the same candidates share their prefix
            some = everyone[first : first + at_once]
            self._waiting += [_Unit(some, [answers[k][n] for k in some for n in numbers]) for numbers in groups]

    def advance(self) -> list[Answer]:
        """One pass of the model. Gives the answers that have gained a token."""
        while self._waiting and all(answer.is_over(self._stops) for answer in self._waiting[0].answers):
            self._waiting.popleft()  # nobody waits for these any more
        if self.is_idle:
            return []
        if self._waiting and self._has_room_for(self._waiting[0]):
            unit = self._waiting.popleft()
            moved = unit.answers
            logits = self._read(unit)
            self._active = self._active + moved
        else:
            self._set_aside_what_does_not_fit()
            moved = self._active
            logits = self._step()
        for answer, token in zip(moved, pick_tokens(logits, moved, self._path.model.dtype), strict=True):
            answer.add(token)
        self._drop_finished()
        return moved

    def _length(self, answer: Answer) -> int:
        return self._candidates.prompt_length + len(answer.context) + len(answer.tokens)

    def _cached_length(self, answers: Sequence[Answer]) -> int:
        return max(map(self._length, answers)) - self._cache.offset

    def _slots_for(self, answers: Sequence[Answer]) -> int:
        """How many answers like these fit, with room to grow."""
        to_come = min(_USUAL_ANSWER_TOKENS, max(one.decoding.max_new_tokens - len(one.tokens) for one in answers))
        return max(1, min(self._most_slots, self._cache.most_tokens // (self._cached_length(answers) + to_come)))

    def _has_room_for(self, unit: _Unit) -> bool:
        together = self._active + unit.answers
        return not self._active or len(together) <= self._slots_for(together)

    def _set_aside_what_does_not_fit(self) -> None:
        """Such an answer is read again later, with the tokens that it has by now."""
        while len(self._active) > 1 and len(self._active) * self._cached_length(self._active) > self._cache.most_tokens:
            *self._active, last = self._active
            self.add(last)

    def _prefix(self, candidates: range) -> Prefix:
        if candidates not in self._prefixes:
            with self._acting(self._chosen(candidates)) as prompts:
                self._prefixes = {candidates: self._path.begin(prompts, id_tensor(self._shared, self._path.device))}
        return self._prefixes[candidates]

    def _read(self, unit: _Unit) -> Tensor:
        """Reads the contexts into the next free slots, and gives the logits of the next tokens."""
        path = self._path
        prefix = self._prefix(unit.candidates)
        of_first = unit.answers[: len(unit.answers) // len(unit.candidates)]
        leads = [answer.context[len(self._shared) :] + tuple(answer.tokens) for answer in of_first]
        trees = Trees.grow(leads, [Encoded(lead, ((0,),), 0, False) for lead in leads], path.device)
        together = self._active + unit.answers
        self._cache.make_room(len(together), self._cached_length(together))

        def keep(heads: Heads, *keys_and_values: Tensor) -> None:
            sides = [trees.layout.pad(side) for side in keys_and_values]
            if prefix.length > self._cache.offset:
                before = (side.repeat_interleave(len(leads), 0) for side in prefix.keys_and_values[heads.layer])
                sides = [torch.cat(parts, 1) for parts in zip(before, sides, strict=True)]
            self._cache.keep(len(self._active), heads.layer, *(by_head(side, heads.size) for side in sides))

        with self._acting(self._chosen(unit.candidates)):
            return path.head(path.leave(path.read(prefix, trees, keep))).flatten(0, 1)

    def _step(self) -> Tensor:
        active = self._active
        ends = [self._length(answer) - 1 for answer in active]
        tokens, positions = id_tensor([[answer.tokens[-1] for answer in active], ends], self._path.device)
        self._cache.make_room(len(active), self._cached_length(active))
        with self._acting(self._chosen([answer.candidate for answer in active])):
            return self._path.step(tokens, positions, self._cache.attention(positions, max(ends)))

    def _chosen(self, numbers: Sequence[int]) -> Adaptation:
        values = self._candidates.values
        if len(set(numbers)) == 1:
            return self._candidates.with_values(values[numbers[0], None])
        return self._candidates.with_values(values[id_tensor(numbers, values.device)])

    def _drop_finished(self) -> None:
        """The last answers fill the slots of those that have ended, so little is copied."""
        goes_on = [not answer.is_over(self._stops) for answer in self._active]
        count = sum(goes_on)
        holes = [slot for slot in range(count) if not goes_on[slot]]
        fillers = [slot for slot in range(count, len(goes_on)) if goes_on[slot]]
        if holes:
            self._cache.move(*id_tensor([fillers, holes], self._path.device))
        source = dict(zip(holes, fillers, strict=True))
        self._active = [self._active[source.get(slot, slot)] for slot in range(count)]
