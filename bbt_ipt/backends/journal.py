"""Makes a forward-only run resumable: it keeps every answer, and a repeat of the run reads them back.

Seeded optimizers retrace their path from the same scores, so none of their state is ever saved.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from bbt_ipt.backends.protocol import Backend, Reading
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.measuring import Measurement
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Decoding, Generated, Inputs, Spelling
from bbt_ipt.core.validation import Validated


class _Notes(Validated):
    texts: list[Any] | None
    seconds: float
    traffic: dict[str, int]
    dtype: str | None
    weights: str | None


_Reply = tuple[files.Arrays, list[Any]]


class Journal(Backend):
    """One run's view of a backend. Without a folder it only counts that run's traffic."""

    def __init__(self, inner: Backend, folder: Path | None, meter: Meter) -> None:
        self._inner = inner
        self._folder = folder
        self._meter = meter
        self.info = inner.info
        self.device = inner.device
        self._unread = {path.stem: path for path in folder.glob("*.safetensors")} if folder else {}
        self._traffic: Counter[str] = Counter()
        self._is_retracing = True

    def log_probs(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        def ask() -> _Reply:
            return {"scores": self._inner.log_probs(candidates, inputs)}, []

        return self._recall((candidates.digest(), inputs.key, 0), ask, candidates.approximate)[0]["scores"]

    def generate(self, candidates: Adaptation, inputs: Inputs, decoding: Decoding) -> list[list[Generated]]:
        question = candidates.digest(), inputs.key, decoding
        _, made = self._recall(
            question, lambda: ({}, self._inner.generate(candidates, inputs, decoding)), candidates.approximate
        )
        return [[Generated(*answer) for answer in answers] for answers in made]

    def states(self, candidate: Adaptation, inputs: Inputs) -> Reading:
        question = candidate.digest(), inputs.key, "states"
        return Reading(**self._recall(question, lambda: (self._inner.states(candidate, inputs)._asdict(), []))[0])

    def survey(self, inputs: Inputs, layers: int | None) -> files.Arrays:
        return self._recall((layers, inputs.key, "survey"), lambda: (self._inner.survey(inputs, layers), []))[0]

    def token_losses(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        def ask() -> _Reply:
            return {"losses": self._inner.token_losses(candidates, inputs)}, []

        return self._recall((candidates.digest(), inputs.key, "tokens"), ask, candidates.approximate)[0]["losses"]

    def measure(self, candidate: Adaptation, inputs: Inputs, wanted: Measurement) -> files.Arrays:
        return self._recall(
            (candidate.digest(), inputs.key, asdict(wanted)),
            lambda: (self._inner.measure(candidate, inputs, wanted), []),
            candidate.approximate,
        )[0]

    def spell(self, texts: Sequence[str]) -> Spelling:
        return self._inner.spell(texts)

    def traffic(self) -> dict[str, int]:
        return dict(self._traffic)

    @property
    def unread(self) -> list[Path]:
        """The earlier entries that this run has had no use for."""
        return list(self._unread.values())

    @property
    def has_caught_up(self) -> bool:
        """Whether the run has come to where the earlier one was stopped."""
        return not (self._unread and self._is_retracing)

    def _recall(self, question: tuple, ask: Callable[[], _Reply], approximate: bool = False) -> _Reply:
        key = files.digest([self.info.fingerprint, *question]) if self._folder else ""
        dtype = self.info.precision(approximate)
        path = self._unread.pop(key, None)
        if path and (entry := _read_entry(path)):
            arrays, notes = entry
            if (notes.dtype, notes.weights) == (dtype, self.info.weights):
                self._meter.credit(notes.seconds)
                self._traffic.update(notes.traffic)
                return arrays, notes.texts or []
            self._depart("was done in another precision or with other weights")
        elif not path and self._unread:
            self._depart("took another path")
        began = time.perf_counter()
        before = self._inner.traffic()
        arrays, texts = ask()
        traffic = {name: total - before[name] for name, total in self._inner.traffic().items()}
        self._traffic.update(traffic)
        if self._folder:
            seconds = time.perf_counter() - began
            notes = _Notes(texts=texts, seconds=seconds, traffic=traffic, dtype=dtype, weights=self.info.weights)
            files.write_arrays(self._folder / f"{key}.safetensors", arrays, notes.model_dump())
        return arrays, texts

    def _depart(self, why: str) -> None:
        if self._is_retracing:
            log.warning("Some of the work so far %s, so that part is done again.", why)
        self._is_retracing = False


def _read_entry(path: Path) -> tuple[files.Arrays, _Notes] | None:
    """None if it is damaged. It is then asked again."""
    try:
        arrays, written = files.read_arrays(path)
        return (arrays, _Notes.model_validate(written)) if files.is_whole(path) else None
    except (BbtIptError, ValidationError):
        return None
