"""An answer that is being generated, and how its next token is picked."""

import random
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from bbt_ipt.core.records import Decoding
from bbt_ipt.models.layers.head import not_finite
from bbt_ipt.models.tokenizing import Ids


class Answer:
    """It has dice of its own, so that it does not depend on its neighbours in a batch."""

    def __init__(self, context: Ids, decoding: Decoding, candidate: int = 0) -> None:
        self.context = context
        self.decoding = decoding
        self.candidate = candidate
        self.tokens: list[int] = []
        """With the end token, unless it is cut."""
        self._dice = random.Random(f"{decoding.seed} {context}")
        self._is_abandoned = False
        self.listener: Callable[[], object] | None = None
        """Is called after each token."""

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if self.listener:
            self.listener()

    def abandon(self) -> None:
        """Nobody waits for the rest. Any thread may say so."""
        self._is_abandoned = True

    def is_over(self, stops: Collection[int]) -> bool:
        has_ended = bool(self.tokens) and self.tokens[-1] in stops
        return has_ended or self._is_abandoned or len(self.tokens) >= self.decoding.max_new_tokens

    def sample(self, logits: Tensor) -> int:
        odds = ((logits - logits.max()) / self.decoding.temperature).softmax(-1)
        if self.decoding.top_p < 1:
            ranked, order = odds.sort(descending=True, stable=True)
            is_beyond = ranked.cumsum(0) - ranked > self.decoding.top_p
            odds = odds.index_fill(0, order[is_beyond], 0)
        sums = odds.cumsum(0)
        return int(torch.searchsorted(sums, self._dice.random() * sums[-1]))


def pick_tokens(logits: Tensor, answers: Sequence[Answer], dtype: torch.dtype) -> list[int]:
    """The next token of each. `dtype` is the model's, for the message if its outputs have overflowed."""
    # numpy's argmax is far quicker. Of a row, -inf may stand anywhere but at the top.
    best = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    likeliest = best.where(logits.amax(-1).isfinite(), -1).tolist()
    if -1 in likeliest:
        raise not_finite(dtype)
    return [
        answer.sample(row) if answer.decoding.temperature else token
        for answer, row, token in zip(answers, logits, likeliest, strict=True)
    ]
