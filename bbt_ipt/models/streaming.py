"""Answers that are asked for one by one, at any time, and written together."""

import torch

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.quiet import quietly
from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.picking import Answer


class Stream:
    """One thread uses it. A new answer joins at the next token; or, where the stock loop writes, at the next batch."""

    def __init__(self, model: FrozenModel, candidate: Adaptation, stops: list[int]) -> None:
        self._model = model
        self._candidate = candidate.to(model.device, model.model.dtype)
        self._stops = stops
        self._decoder = model.decoder(self._candidate, stops) if model.decodes(candidate) else None
        self._waiting: list[Answer] = []

    @property
    def is_idle(self) -> bool:
        return self._decoder.is_idle if self._decoder else not self._waiting

    def add(self, answer: Answer) -> None:
        if self._decoder:
            self._decoder.add(answer)
        else:
            self._waiting.append(answer)

    @torch.inference_mode()
    def advance(self) -> None:
        with self._model.evaluating():
            if self._decoder:
                self._decoder.advance()
                return
            answers = self._waiting
            self._waiting = []
            rows = [Encoded(answer.context, (), 0, False) for answer in answers]
            with quietly():
                self._model.generate_plainly(self._candidate, rows, answers, self._stops)
