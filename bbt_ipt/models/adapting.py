"""Scores adapters. What they leave alone is computed once a row, and a whole population shares it."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from bbt_ipt.core.adaptation import Adapters, Basis
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Inputs
from bbt_ipt.models.encoding import Encoded, TextEncoder
from bbt_ipt.models.paths.base import Kept, Scored, ScoringPath, StagedPath
from bbt_ipt.models.paths.packing import id_tensor, prefixes, telling_beginnings
from bbt_ipt.models.paths.plain import PlainPath
from bbt_ipt.models.places import Hook, Place, find_places, fitting, hooked, updating
from bbt_ipt.models.tokenizing import Ids

_LIMIT_VARIABLE = "BBT_IPT_CONTEXT_MB"
_DEFAULT_MEGABYTES = 256
_MOST_AT_ONCE = 32
_TEXT_TOKENS_PER_TOKEN = 8  # a text's token is only attended to, which takes a small part of a token's memory


def context_limit() -> float:
    """In bytes."""
    try:
        return max(0.0, float(os.environ.get(_LIMIT_VARIABLE, _DEFAULT_MEGABYTES))) * 1e6
    except ValueError as error:
        raise BbtIptError(f"{_LIMIT_VARIABLE} must be a number of megabytes.") from error


def _bytes(kept: Kept) -> int:
    return sum(part.nbytes for part in kept)


def _shortened(answers: tuple[Ids, ...], path: ScoringPath) -> tuple[tuple[Ids, ...], Tensor]:
    """The answers' telling beginnings, and where their tree lies in the whole one."""
    beginnings = telling_beginnings(answers)
    tree = prefixes(answers)
    root = len(path.decoder_lead[1:])
    return beginnings, id_tensor([*range(root), *(root + tree[node] for node in prefixes(beginnings))], path.device)


class _Batch(NamedTuple):
    rows: list[Encoded]
    prepared: Any
    nodes: list[Tensor] | None
    """If only the labels' beginnings are scored: which of each row's kept states those need."""


class _Plan(NamedTuple):
    at_once: int
    batches: list[_Batch]
    original_order: Tensor


class AdapterEngine:
    def __init__(self, path: ScoringPath, encoder: TextEncoder) -> None:
        self._path = path
        self._encoder = encoder
        self.places = find_places(path.model)
        self.contexts: LRUCache[tuple[int, Encoded], Kept] = LRUCache(context_limit(), getsizeof=_bytes)
        self._lock = threading.Lock()
        self._watch: Hook | None = None
        self._plan = lru_cache(maxsize=8)(self._make_plan)
        self._rests: LRUCache[Inputs, Tensor] = LRUCache(4)

    def score(self, candidates: Adapters, inputs: Inputs, budget: int) -> Scored:
        """An approximate score follows only the tokens that tell labels apart. The others count as when untuned."""
        if not (candidates.approximate and self._has_long_labels(inputs)):
            return self._score(candidates, inputs, budget, False)
        rest = self._rests.get(inputs)
        if rest is None:
            whole, begun = (self._score(candidates.untouched(), inputs, budget, cut).scores for cut in (False, True))
            rest = (whole - begun).nan_to_num(0.0)
            with self._lock:
                self._rests[inputs] = rest
        scores, states = self._score(candidates, inputs, budget, True)
        return Scored((scores + rest).log_softmax(-1), states)

    def _has_long_labels(self, inputs: Inputs) -> bool:
        can_cut = isinstance(self._path, StagedPath) and self._path.keeps_trees and inputs.kind == "classification"
        return can_cut and any(len(ids) > 1 for row in self._encoder.encode(inputs, 0) for ids in row.answers)

    def _score(self, candidates: Adapters, inputs: Inputs, budget: int, cuts: bool) -> Scored:
        places = self.places_of(candidates.basis)
        first = min(place.layer for place in places.values())
        plan = self._plan(inputs, len(candidates), budget, cuts)
        by_batch = []
        for rows, batch, nodes in plan.batches:
            kept = self._kept(rows, first, budget)
            by_chunk = []
            if nodes:
                kept = [(tree[some], *others) for (tree, *others), some in zip(kept, nodes, strict=True)]
            for values in candidates.values.split(plan.at_once):
                by_chunk.append(self._score_batch(candidates.with_values(values), rows, batch, kept, first))
            by_batch.append(Scored.join(by_chunk, 0))
        return Scored.join(by_batch, 1).in_order(plan.original_order)

    def forget(self) -> None:
        self._plan.cache_clear()
        with self._lock:
            self.contexts.clear()
            self._rests.clear()

    @contextmanager
    def watched(self, watch: Hook) -> Iterator[None]:
        """Shows `watch` each adapted place while candidates are scored, but not while contexts are made."""
        self._watch = watch
        try:
            yield
        finally:
            self._watch = None

    def places_of(self, basis: Basis) -> dict[str, Place]:
        return fitting(self.places, basis)

    def _score_batch(self, chunk: Adapters, rows: list[Encoded], batch: Any, kept: list[Kept], first: int) -> Scored:
        path = self._path
        places = {name: self.places[name] for name in chunk.basis.places}
        update = updating(chunk, path.adapted_positions(rows) if isinstance(path, PlainPath) else None)
        with hooked(places, update), hooked(places if self._watch else {}, self._watch or update):
            if isinstance(path, StagedPath):
                return path.above(kept, batch, first, len(chunk))
            return path.score(path.no_prompt().expand(len(chunk), -1, -1), batch)

    @torch.inference_mode(False)  # what is kept may later serve backprop
    def _kept(self, rows: Sequence[Encoded], first: int, budget: int) -> list[Kept]:
        path = self._path
        if not isinstance(path, StagedPath):
            return []
        with self._lock:
            found = {row: context for row in rows if (context := self.contexts.get((first, row)))}
        missing = [row for row in dict.fromkeys(rows) if row not in found]
        for group in path.group(missing, [path.size(row, 0, 0) for row in missing], budget):
            batch = [missing[number] for number in group]
            with torch.no_grad():
                made = dict(zip(batch, path.below(batch, first), strict=True))
            found |= made
            with self._lock:
                small = (row for row in made if _bytes(made[row]) <= self.contexts.maxsize)
                self.contexts.update({(first, row): made[row] for row in small})
        return [found[row] for row in rows]

    @torch.inference_mode(False)
    def _make_plan(self, inputs: Inputs, candidates: int, budget: int, cuts: bool) -> _Plan:
        path = self._path
        whole = self._encoder.encode(inputs, 0)
        shortened = cache(partial(_shortened, path=path))
        rows = [row._replace(answers=shortened(row.answers)[0]) for row in whole] if cuts else whole
        own = [path.size_above(row) if isinstance(path, StagedPath) else path.size(row, 0, 0) for row in rows]
        chunks = -(-candidates // max(1, min(_MOST_AT_ONCE * path.mixes_adapters, budget // max(own))))
        at_once = -(-candidates // chunks)
        sizes = [at_once * n + len(row.context) // _TEXT_TOKENS_PER_TOKEN for n, row in zip(own, rows, strict=True)]
        groups = path.group(rows, sizes, budget)
        batches = []
        for group in groups:
            members = [rows[number] for number in group]
            staged = isinstance(path, StagedPath) and path.prepare_above(members, inputs.width)
            prepared = staged or path.prepare(members, 0, 0, inputs.width)
            nodes = [shortened(whole[number].answers)[1] for number in group] if cuts else None
            batches.append(_Batch([whole[number] for number in group], prepared, nodes))
            if cuts:
                prepared.scorer.among_rivals()
        return _Plan(at_once, batches, id_tensor([n for group in groups for n in group], path.device).argsort())
