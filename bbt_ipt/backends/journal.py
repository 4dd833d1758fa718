"""Makes a forward-only run resumable: it keeps every answer, and a repeat of the run reads them back.

Seeded optimizers retrace their path from the same scores, so none of their state is ever saved.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import ValidationError

from bbt_ipt.backends.protocol import Backend, Reading
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Inputs, Spelling
from bbt_ipt.core.validation import Validated


class _Answer(NamedTuple):
    arrays: files.Arrays
    texts: list[str] = []


class _Notes(Validated):
    texts: list[str] | None
    seconds: float
    traffic: dict[str, int]
    dtype: str | None = None
    weights: str | None = None


class Journal(Backend):
    """One run's view of a backend. Without a folder it only counts that run's traffic."""

    def __init__(self, inner: Backend, folder: Path | None, meter: Meter) -> None:
        self._inner, self._folder, self._meter = inner, folder, meter
        self.info, self.device = inner.info, inner.device
        self._earlier = {path.stem: path for path in folder.glob("*.safetensors")} if folder else {}
        self._traffic: Counter[str] = Counter()

    def score(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        keys = self._keys(candidates, inputs, 0)
        answer = self._recall(
            keys, lambda: _Answer({"scores": self._inner.score(candidates, inputs)}), candidates.rough
        )
        return answer.arrays["scores"]

    def generate(self, candidate: Adaptation, inputs: Inputs, max_new_tokens: int) -> list[str]:
        keys = self._keys(candidate, inputs, max_new_tokens)
        return self._recall(keys, lambda: _Answer({}, self._inner.generate(candidate, inputs, max_new_tokens))).texts

    def states(self, candidate: Adaptation, inputs: Inputs) -> Reading:
        keys = [self._key(candidate.digest(), inputs, "states")]
        return Reading(**self._recall(keys, lambda: _Answer(self._inner.states(candidate, inputs)._asdict())).arrays)

    def survey(self, inputs: Inputs, layers: int | None) -> files.Arrays:
        keys = [self._key(layers, inputs, "survey")]
        return self._recall(keys, lambda: _Answer(self._inner.survey(inputs, layers))).arrays

    def spell(self, texts: Sequence[str]) -> Spelling:
        return self._inner.spell(texts)

    def traffic(self) -> dict[str, int]:
        return dict(self._traffic)

    def _is_of_this_model(self, notes: _Notes, dtype: str | None) -> bool:
        same = notes.dtype in (None, dtype) and notes.weights in (None, self.info.weights)
        if not same:
            log.warning("The work so far was done in another precision or with other weights, so it is done again.")
        return same

    def _key(self, *question: object) -> str:
        parts = (part.key if isinstance(part, Inputs) else part for part in question)
        return files.digest([self.info.fingerprint, *parts])

    def _keys(self, candidates: Adaptation, inputs: Inputs, new_tokens: int) -> Iterator[str]:
        """The question's key, and then the one that release 0.1 gave it, from each prompt's first token."""
        yield self._key(candidates.digest(), inputs, new_tokens)
        if self._earlier and isinstance(candidates, Prompts):
            prompts = candidates.values[0] if new_tokens else candidates.values
            marks = files.digest_arrays({"first tokens": prompts[..., :1, :].cpu().numpy()})
            yield self._key(marks, list(prompts.shape), inputs, new_tokens)

    def _recall(self, names: Iterable[str], ask: Callable[[], _Answer], rough: bool = False) -> _Answer:
        keys, dtype = list(names) if self._folder else [], self.info.precision(rough)
        for path in (self._earlier.pop(key) for key in keys if key in self._earlier):
            if (entry := _read_entry(path)) and self._is_of_this_model(entry[1], dtype):
                answer, notes = entry
                self._meter.credit(notes.seconds)
                self._traffic.update(notes.traffic)
                return answer
        began, before = time.perf_counter(), self._inner.traffic()
        answer = ask()
        traffic = {name: total - before[name] for name, total in self._inner.traffic().items()}
        self._traffic.update(traffic)
        if self._folder:
            seconds = time.perf_counter() - began
            notes = _Notes(texts=answer.texts, seconds=seconds, traffic=traffic, dtype=dtype, weights=self.info.weights)
            files.write_arrays(self._folder / f"{keys[0]}.safetensors", answer.arrays, notes.model_dump())
        return answer


def _read_entry(path: Path) -> tuple[_Answer, _Notes] | None:
    """None if it is damaged. It is then asked again."""
    if not files.is_whole(path):
        return None
    arrays, written = files.read_arrays(path)
    try:
        notes = _Notes.model_validate(written)
    except ValidationError:
        return None
    return _Answer(arrays, notes.texts or []), notes
