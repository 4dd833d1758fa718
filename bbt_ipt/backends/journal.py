"""Makes a forward-only run resumable: it keeps every answer, and a repeat of the run reads them back.

Seeded optimizers retrace their path from the same scores, so none of their state is ever saved.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.records import Inputs


class _Answer(NamedTuple):
    arrays: files.Arrays
    texts: list[str] | None = None


class Journal(Backend):
    """One run's view of a backend. Without a folder it only counts that run's traffic."""

    def __init__(self, inner: Backend, folder: Path | None, meter: Meter) -> None:
        self._inner, self._folder, self._meter = inner, folder, meter
        self.info, self.device = inner.info, inner.device
        self._earlier = {path.stem: path for path in folder.glob("*.safetensors")} if folder else {}
        self._traffic: Counter[str] = Counter()

    def score(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        answer = self._recall(candidates, inputs, 0, lambda: _Answer({"scores": self._inner.score(candidates, inputs)}))
        return answer.arrays["scores"]

    def generate(self, candidate: Adaptation, inputs: Inputs, max_new_tokens: int) -> list[str]:
        def ask() -> _Answer:
            return _Answer({}, self._inner.generate(candidate, inputs, max_new_tokens))

        return self._recall(candidate, inputs, max_new_tokens, ask).texts or []

    def traffic(self) -> dict[str, int]:
        return dict(self._traffic)

    def _keys(self, candidates: Adaptation, inputs: Inputs, new_tokens: int) -> Iterator[str]:
        """The question's key, and then the one that release 0.1 gave it, from each prompt's first token."""
        yield files.digest([self.info.fingerprint, candidates.digest(), astuple(inputs), new_tokens])
        if self._earlier and isinstance(candidates, Prompts):
            prompts = candidates.values[0] if new_tokens else candidates.values
            marks = files.digest_arrays({"first tokens": prompts[..., :1, :].cpu().numpy()})
            yield files.digest([self.info.fingerprint, marks, list(prompts.shape), astuple(inputs), new_tokens])

    def _recall(self, candidates: Adaptation, inputs: Inputs, new_tokens: int, ask: Callable[[], _Answer]) -> _Answer:
        keys = list(self._keys(candidates, inputs, new_tokens)) if self._folder else []
        if known := next((key for key in keys if key in self._earlier), None):
            arrays, notes = files.read_arrays(self._earlier.pop(known))
            self._meter.credit(notes["seconds"])
            self._traffic.update(notes["traffic"])
            return _Answer(arrays, notes["texts"])
        began, before = time.perf_counter(), self._inner.traffic()
        answer = ask()
        traffic = {name: total - before[name] for name, total in self._inner.traffic().items()}
        self._traffic.update(traffic)
        if self._folder:
            notes = {"texts": answer.texts, "seconds": time.perf_counter() - began, "traffic": traffic}
            files.write_arrays(self._folder / f"{keys[0]}.safetensors", answer.arrays, notes)
        return answer
