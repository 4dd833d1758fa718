"""Rows laid end to end, so that no linear layer ever multiplies padding.

Answers are laid out as a tree of their prefixes: the context runs once for all of them, and so
does any beginning that they share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.layers.head import soft_capped
from bbt_ipt.models.tokenizing import Ids


def id_tensor(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device=device)


def by_head(x: Tensor, head_size: int) -> Tensor:
    """[rows, tokens, hidden] -> [rows, heads, tokens, head]. On MPS, attention can misread a transposed view."""
    heads = x.unflatten(-1, (-1, head_size)).transpose(1, 2)
    return heads.contiguous() if x.is_mps else heads


def attention(
    q: Tensor, k: Tensor, v: Tensor, head_size: int, mask: Tensor | None, scale: float | None, cap: float | None
) -> Tensor:
    """All are [rows, tokens, heads * head]. `mask` is additive, and `cap` bounds the logits as Gemma 2 does."""
    q, k, v = (by_head(x, head_size) for x in (q, k, v))
    group = q.shape[1] // k.shape[1]
    if group > 1 and (cap or not q.is_cpu):  # a GPU's kernel for masks can't share heads
        k = k.repeat_interleave(group, 1)
        v = v.repeat_interleave(group, 1)
    if cap:
        logits = soft_capped(q @ k.mT * (scale or head_size**-0.5), cap)
        mixed = (logits if mask is None else logits + mask).softmax(-1) @ v
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] > k.shape[1])
    return mixed.transpose(1, 2).flatten(2)


class Ragged:
    """Converts between packed states [K, T, ...] and the padded rows that attention needs."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.rows = len(lengths)
        self.width = max(lengths)
        self.starts = [0, *accumulate(lengths)][:-1]
        self.uniform = min(lengths) == self.width
        real = torch.arange(self.width) < torch.tensor(lengths)[:, None]
        self.real = real.to(device)
        self.positions = real.nonzero()[:, 1].to(device)
        self._spread = (real.flatten().cumsum(0) - 1).to(device)
        self._pick = real.flatten().nonzero()[:, 0].to(device)

    def pad(self, packed: Tensor) -> Tensor:
        spread = packed if self.uniform else packed.index_select(1, self._spread)
        return spread.reshape(-1, self.width, *packed.shape[2:])

    def unpad(self, padded: Tensor) -> Tensor:
        flat = padded.reshape(-1, self.rows * self.width, *padded.shape[2:])
        return flat if self.uniform else flat.index_select(1, self._pick)

    def apart(self, packed: Tensor) -> list[Tensor]:
        """[1, T, ...] -> a copy of each row's own, which keeps no other row's memory alive."""
        return [part.clone() for part in packed[0].split(self.lengths)]

    def key_mask(self, prompts: int, dtype: torch.dtype) -> Tensor | None:
        return None if self.uniform else additive(self.real[:, None, None, :], prompts, dtype)

    def attend(
        self,
        qkv: Sequence[Tensor],
        head_size: int,
        mask: Tensor | None,
        scale: float | None = None,
        prefix: Sequence[Tensor] | None = None,
        cap: float | None = None,
    ) -> Tensor:
        """Attention within each row, and to the keys and values of a prefix that all rows share."""
        q, k, v = (self.pad(x) for x in qkv)
        if prefix is not None:
            k, v = (
                torch.cat([shared.repeat_interleave(self.rows, 0), unshared], 1)
                for shared, unshared in zip(prefix, (k, v), strict=True)
            )
        return self.unpad(attention(q, k, v, head_size, mask, scale, cap))


def per_prompt(per_row: Tensor, prompts: int) -> Tensor:
    """[rows, ...] -> something that broadcasts against [prompts * rows, ...]."""
    return per_row if len(per_row) == 1 else per_row.repeat(prompts, *[1] * (per_row.dim() - 1))


def additive(visible: Tensor, prompts: int, dtype: torch.dtype) -> Tensor:
    mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
    return per_prompt(mask, prompts)


class Contexts:
    """Each row's prompt and tokens, for models that read them in both directions."""

    def __init__(self, rows: Sequence[Encoded], prompt_length: int, device: torch.device) -> None:
        self.layout = Ragged([prompt_length + len(row.context) for row in rows], device)
        self.ids = id_tensor([i for row in rows for i in row.context], device)
        self.token_positions = id_tensor([prompt_length + n for row in rows for n in range(len(row.context))], device)
        is_token = self.layout.positions >= prompt_length
        self._order = torch.where(is_token, prompt_length + is_token.cumsum(0) - 1, self.layout.positions)

    def join(self, of_prompts: Tensor, of_tokens: Tensor) -> Tensor:
        """[K, L, ...] and [tokens, ...] -> packed rows. Until the first attention, the two can be computed apart."""
        return torch.cat([of_prompts, of_tokens.expand(len(of_prompts), -1, -1)], 1).index_select(1, self._order)


class Step(NamedTuple):
    """One token of an answer, and the read position whose state predicts it."""

    reader: int
    token: int
    weight: float
    # A softmax denominator that is part of all of a row's answers cancels between them.
    needs_denominator: bool


Answers = list[list[list[Step]]]
"""By row, by candidate, by token."""


def prefixes(answers: Sequence[Ids]) -> dict[Ids, int]:
    """Every proper prefix of an answer, numbered so that parents come first."""
    distinct = dict.fromkeys(answer[:length] for answer in answers for length in range(len(answer)))
    return {prefix: number for number, prefix in enumerate(distinct)}


@dataclass
class Trees:
    """Each row's lead tokens followed by the tree of its answers, for left-to-right models."""

    layout: Ragged
    ids: Tensor
    depths: Tensor
    visible: Tensor
    readers: Tensor
    answers: Answers

    @classmethod
    def grow(cls, leads: Sequence[Ids], rows: Sequence[Encoded], device: torch.device) -> "Trees":
        trees = [prefixes(row.answers) for row in rows]
        layout = Ragged([len(lead) + len(tree) - 1 for lead, tree in zip(leads, trees, strict=True)], device)
        visible = torch.ones(len(rows), layout.width, layout.width, dtype=torch.bool).tril().numpy()
        ids: list[int] = []
        depths: list[int] = []
        readers: list[int] = []
        answers: Answers = []
        for number, (lead, tree, row) in enumerate(zip(leads, trees, rows, strict=True)):
            root = len(lead) - 1
            answers.append(_tree_steps(row.answers, tree, len(readers)))
            readers += [len(ids) + root + node for node in tree.values()]
            ids += [*lead, *(prefix[-1] for prefix in tree if prefix)]
            depths += [*range(root), *(root + len(prefix) for prefix in tree)]
            for prefix, node in tree.items():
                if prefix:
                    visible[number, root + node] = visible[number, root + tree[prefix[:-1]]]
                    visible[number, root + node, root + node] = True
        tensors = (id_tensor(ids, device), id_tensor(depths, device), torch.from_numpy(visible).to(device))
        return cls(layout, *tensors, id_tensor(readers, device), answers)


def _tree_steps(answers: Sequence[Ids], tree: dict[Ids, int], first_reader: int) -> list[list[Step]]:
    alone = len(answers) == 1
    common = -1 if alone else fork(answers)
    return [
        [
            Step(first_reader + tree[answer[:depth]], token, 1 / len(answer) if alone else 1, depth > common)
            for depth, token in enumerate(answer)
        ]
        for answer in answers
    ]


def telling_beginnings(answers: Sequence[Ids]) -> tuple[Ids, ...]:
    """Each answer as far as the token that sets it apart from all the others."""
    needed = dict.fromkeys(answers, 1)
    for pair in pairwise(sorted(needed)):
        needed |= {answer: max(needed[answer], common_length(pair) + 1) for answer in pair}
    return tuple(answer[: needed[answer]] for answer in answers)


def fork(answers: Sequence[Ids]) -> int:
    """The first token in which the answers differ. For a lone answer, its first."""
    return min(common_length(answers), min(map(len, answers)) - 1) if len(answers) > 1 else 0


def common_length(sequences: Sequence[Ids]) -> int:
    first = min(sequences)
    last = max(sequences)
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
