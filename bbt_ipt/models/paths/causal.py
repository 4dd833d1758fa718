"""Fast paths for causal models: the stock model's layers, called on packed rows, with attention done here.

The prompt, and the tokens that all rows begin with (a chat template's header, say), run once for
each prompt. Every row then attends to their keys and values.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.layers.head import OutputHead
from bbt_ipt.models.paths.answers import AnswerScorer
from bbt_ipt.models.paths.base import Scored, ScoringPath
from bbt_ipt.models.paths.packing import Trees, additive, attention, by_head, common_length
from bbt_ipt.models.tokenizing import Ids


class Heads(NamedTuple):
    """How one layer attends."""

    layer: int
    size: int
    window: int | None = None
    """If given, a token sees only so many of the last positions."""
    cap: float | None = None


Attend = Callable[[Heads, Tensor, Tensor, Tensor], Tensor]
"""Mixes the values. Queries, keys and values are [K, tokens, heads * head]."""
Watch = Callable[[Heads, Tensor, Tensor], None]
"""Is shown each layer's keys and values."""


class RunLayer(Protocol):
    def __call__(self, x: Tensor, number: int, attend: Attend, readers: Tensor | None = None) -> Tensor:
        """With `readers`, it gives the output at those tokens alone."""


class CausalBatch(NamedTuple):
    trees: Trees
    scorer: AnswerScorer


class Prefix(NamedTuple):
    prompts: int
    length: int
    keys_and_values: list[tuple[Tensor, Tensor]]


def within_window(visible: Tensor, of_queries: Tensor, of_keys: Tensor, window: int | None) -> Tensor:
    """`visible` is [..., queries, keys], and the other two are their positions."""
    return visible if window is None else visible & (of_queries[..., :, None] - of_keys[..., None, :] < window)


def dense_attention(visible: Tensor, positions: Tensor) -> Attend:
    """Among the tokens of one sequence, where `visible` [tokens, tokens] says who sees whom."""

    def attend(heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = additive(within_window(visible, positions, positions, heads.window)[None, None], 1, q.dtype)
        return attention(q, k, v, heads.size, mask, None, heads.cap)

    return attend


class CausalPath(ScoringPath):
    layers: Any

    def __init__(self, model: Any, decoder_lead: Ids) -> None:
        super().__init__(model, decoder_lead)
        self.head = OutputHead(model)

    def enter(self, prompts: Tensor, ids: Tensor, positions: Tensor) -> tuple[Tensor, RunLayer]:
        """For each prompt followed by the tokens: the first layer's input, and what runs a layer."""
        raise NotImplementedError

    def leave(self, x: Tensor) -> Tensor:
        """From the last layer's output to what the head reads."""
        raise NotImplementedError

    def embedded(self, prompts: Tensor, ids: Tensor) -> Tensor:
        tokens = self.model.get_input_embeddings()(ids).expand(len(prompts), -1, -1)
        return torch.cat([prompts, tokens], 1) if prompts.shape[1] else tokens

    def shared_tokens(self, rows: Sequence[Encoded]) -> Ids:
        # Each row keeps its last token: that one predicts the answer.
        return rows[0].context[: common_length([row.context[:-1] for row in rows])]

    def size(self, row: Encoded, prompt_length: int, shared: int) -> int:
        return super().size(row, 0, 0) - shared

    def prepare(self, rows: Sequence[Encoded], prompt_length: int, shared: int, width: int) -> CausalBatch:
        trees = Trees.grow([row.context[shared:] for row in rows], rows, self.device)
        return CausalBatch(trees, AnswerScorer(trees.answers, width, self.device))

    def begin(self, prompts: Tensor, shared: Tensor) -> Prefix:
        prefix = Prefix(len(prompts), prompts.shape[1] + len(shared), [])
        if not prefix.length:
            return prefix
        positions = torch.arange(prefix.length, device=self.device)

        def attend(heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            prefix.keys_and_values.append((k, v))
            if (heads.window or prefix.length) < prefix.length or heads.cap:
                return dense_attention(positions[:, None] >= positions, positions)(heads, q, k, v)
            # Without a mask, a long prompt takes no memory by the square of its length.
            q, k, v = (by_head(side, heads.size) for side in (q, k, v))
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)

        self._through(*self.enter(prompts, shared, positions), attend, readers=positions[:1])
        return prefix

    def score(self, prefix: Prefix, batch: CausalBatch) -> Scored:
        return self._scored(self.read(prefix, batch.trees), batch)

    def read(self, prefix: Prefix, trees: Trees, watch: Watch | None = None) -> Tensor:
        """The last layer's output at the positions that are read."""
        return self._through(*self._enter_after(prefix, trees), self._attend_after(prefix, trees, watch), trees.readers)

    def step(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Reads one more token of each sequence, and gives the next one's logits."""
        return self.head(self.leave(self._through(*self.enter(self.no_prompt(), tokens, positions), attend)))[0]

    def _through(self, x: Tensor, run: RunLayer, attend: Attend, readers: Tensor | None = None) -> Tensor:
        last = len(self.layers) - 1
        for number in range(last):
            x = run(x, number, attend)
        return run(x, last, attend, readers)

    def _enter_after(self, prefix: Prefix, trees: Trees) -> tuple[Tensor, RunLayer]:
        return self.enter(self.no_prompt().expand(prefix.prompts, -1, -1), trees.ids, trees.depths + prefix.length)

    def _attend_after(self, prefix: Prefix, trees: Trees, watch: Watch | None) -> Attend:
        @cache
        def mask(window: int | None, dtype: torch.dtype) -> Tensor:
            own_positions = trees.layout.pad(trees.depths[None]) + prefix.length
            before = torch.arange(prefix.length, device=self.device).expand(len(own_positions), -1)
            visible = F.pad(trees.visible, (prefix.length, 0), value=True)
            visible = within_window(visible, own_positions, torch.cat([before, own_positions], 1), window)
            return additive(visible[:, None], prefix.prompts, dtype)

        def attend(heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if watch:
                watch(heads, k, v)
            shared = prefix.keys_and_values[heads.layer] if prefix.length else None
            return trees.layout.attend((q, k, v), heads.size, mask(heads.window, q.dtype), prefix=shared, cap=heads.cap)

        return attend

    def _scored(self, x: Tensor, batch: CausalBatch) -> Scored:
        states = self.leave(x)
        layer = self.head.layer
        scores = batch.scorer(self.head.scaled(states), layer.weight, layer.bias, self.head.cap)
        return Scored(scores, batch.scorer.at_forks(states))
