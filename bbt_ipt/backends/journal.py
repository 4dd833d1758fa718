"""Makes a forward-only run resumable: it keeps every answer, and a repeat of the run reads them back.

Seeded optimizers retrace their path from the same scores, so none of their state is ever saved.
"""

import time
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bbt_ipt import files
from bbt_ipt.evaluation import Meter
from bbt_ipt.protocols import Backend
from bbt_ipt.records import Inputs


class Journal:
    def __init__(self, inner: Backend, folder: Path, meter: Meter) -> None:
        self._inner, self._folder, self._meter = inner, folder, meter
        self.info, self.device = inner.info, inner.device
        self._earlier = set(folder.glob("*.safetensors"))
        self._earlier_traffic: dict[str, int] = {}

    def score(self, prompts: Tensor, inputs: Inputs) -> np.ndarray:
        return self._recall(prompts, inputs, 0, lambda: ({"scores": self._inner.score(prompts, inputs)}, None))[0][
            "scores"
        ]

    def generate(self, prompt: Tensor, inputs: Inputs, max_new_tokens: int) -> list[str]:
        def ask() -> tuple[files.Arrays, Any]:
            return {}, self._inner.generate(prompt, inputs, max_new_tokens)

        return self._recall(prompt, inputs, max_new_tokens, ask)[1]

    def traffic(self) -> dict[str, int]:
        return {name: total + self._earlier_traffic.get(name, 0) for name, total in self._inner.traffic().items()}

    def close(self) -> None:
        pass

    def _recall(
        self, prompts: Tensor, inputs: Inputs, new_tokens: int, ask: Callable[[], tuple[files.Arrays, Any]]
    ) -> tuple[files.Arrays, Any]:
        # Each prompt's first token tells prompts apart, and little has to leave a GPU for it.
        marks = files.digest_arrays({"first tokens": prompts[..., :1, :].cpu().numpy()})
        key = files.digest([self.info.fingerprint, marks, list(prompts.shape), astuple(inputs), new_tokens])
        path = self._folder / f"{key}.safetensors"
        if path in self._earlier:
            self._earlier.remove(path)
            arrays, notes = files.read_arrays(path)
            self._meter.credit(notes["seconds"])
            for name, amount in notes["traffic"].items():
                self._earlier_traffic[name] = self._earlier_traffic.get(name, 0) + amount
            return arrays, notes["texts"]
        began, before = time.perf_counter(), self._inner.traffic()
        arrays, texts = ask()
        traffic = {name: total - before[name] for name, total in self._inner.traffic().items()}
        files.write_arrays(path, arrays, {"texts": texts, "seconds": time.perf_counter() - began, "traffic": traffic})
        return arrays, texts
