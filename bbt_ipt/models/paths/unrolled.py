"""Llama-like models and GPT-2, whose layers are spelled out here from the stock model's parts.

That saves operations, and lets a population go on from the middle of the stack.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.paths.answers import AnswerScorer
from bbt_ipt.models.paths.base import Kept, Scored, StagedPath, activate, plus, rms_norm
from bbt_ipt.models.paths.causal import Attend, CausalBatch, CausalPath, Heads, RunLayer
from bbt_ipt.models.paths.packing import Trees, id_tensor
from bbt_ipt.models.tokenizing import Ids

Project = Callable[[Tensor, Any], Sequence[Tensor]]
"""Gives a layer's queries, keys and values."""


class _Above(NamedTuple):
    """Each row's last token and the tree of its answers."""

    batch: CausalBatch
    positions: Tensor
    visible: Tensor
    """[rows, 1, 1, tree, text + tree]"""

    @property
    def scorer(self) -> AnswerScorer:
        return self.batch.scorer


class UnrolledPath(CausalPath, StagedPath):
    head_size: int

    def enter(self, prompts: Tensor, ids: Tensor, positions: Tensor) -> tuple[Tensor, RunLayer]:
        x, project = self._enter(self.embedded(prompts, ids), positions)

        def run(x: Tensor, number: int, attend: Attend, readers: Tensor | None = None) -> Tensor:
            layer = self.layers[number]
            mixed = attend(Heads(number, self.head_size), *project(x, layer))
            if readers is not None:
                x = x.index_select(1, readers)
                mixed = mixed.index_select(1, readers)
            return self._finish(x, mixed, layer)

        return x, run

    def below(self, rows: Sequence[Encoded], first: int) -> list[Kept]:
        """For each row: what enters `first` from its last token on, and the text's [S, layers, 2, keys]."""
        shared = self.shared_tokens(rows)
        prefix = self.begin(self.no_prompt(), id_tensor(shared, self.device))
        trees = Trees.grow([row.context[len(shared) :] for row in rows], rows, self.device)
        pairs = []

        def watch(heads: Heads, *keys_and_values: Tensor) -> None:
            if heads.layer >= first:
                pairs.append(torch.stack(keys_and_values, -2)[0])

        x, run = self._enter_after(prefix, trees)
        attend = self._attend_after(prefix, trees, watch)
        for number in range(first):
            x = run(x, number, attend)
        entering = x[0]
        for number in range(first, len(self.layers)):
            x = run(x, number, attend)
        common = [torch.stack(pair, -2)[0] for pair in prefix.keys_and_values[first:]]
        lead = [torch.stack(common, 1)] if common else []
        lengths = trees.layout.lengths
        kept: list[Kept] = []
        for row, x, cached in zip(rows, entering.split(lengths), torch.stack(pairs, 1).split(lengths), strict=True):
            text = len(row.context) - len(shared) - 1
            kept.append((x[text:].clone(), torch.cat([*lead, cached[:text]])))
        return kept

    def prepare_above(self, rows: Sequence[Encoded], width: int) -> _Above:
        trees = Trees.grow([row.context[-1:] for row in rows], rows, self.device)
        lengths = [len(row.context) - 1 for row in rows]
        offsets = [length for length, nodes in zip(lengths, trees.layout.lengths, strict=True) for _ in range(nodes)]
        in_text = torch.arange(max(lengths), device=self.device) < id_tensor(lengths, self.device)[:, None, None]
        visible = torch.cat([in_text.expand(-1, trees.layout.width, -1), trees.visible], -1)
        batch = CausalBatch(trees, AnswerScorer(trees.answers, width, self.device))
        return _Above(batch, trees.depths + id_tensor(offsets, self.device), visible[:, None, None])

    def above(self, kept: Sequence[Kept], batch: _Above, first: int, candidates: int) -> Scored:
        x = torch.cat([states for states, _ in kept]).expand(candidates, -1, -1)
        texts = pad_sequence([text for _, text in kept], batch_first=True).unflatten(-1, (-1, self.head_size))
        _, project = self._enter(x, batch.positions)
        for layer, text in zip(self.layers[first:], texts.unbind(2), strict=True):
            x = self._finish(x, self._attend_beside(project(x, layer), text, batch), layer)
        return self._scored(x, batch.batch)

    def _attend_beside(self, qkv: Sequence[Tensor], text: Tensor, batch: _Above) -> Tensor:
        """Every candidate attends to its own tree, and to the one copy of its row's text."""
        layout = batch.batch.trees.layout
        text_keys, text_values = text.unbind(2)
        shape = (-1, layout.rows, layout.width, text_keys.shape[2])
        q = layout.pad(qkv[0]).reshape(*shape, qkv[0].shape[-1] // qkv[1].shape[-1], self.head_size)
        k, v = (layout.pad(x).reshape(*shape, self.head_size) for x in qkv[1:])
        logits = [torch.einsum("krthgd,rshd->krhgts", q, text_keys), torch.einsum("krthgd,krshd->krhgts", q, k)]
        weights = (torch.cat(logits, -1) * self.head_size**-0.5).masked_fill(~batch.visible, -torch.inf).softmax(-1)
        to_text, to_tree = weights.split([text.shape[1], layout.width], -1)
        mixed = torch.einsum("krhgts,rshd->krthgd", to_text, text_values)
        mixed = mixed + torch.einsum("krhgts,krshd->krthgd", to_tree, v)
        return layout.unpad(mixed.flatten(3).flatten(0, 1))

    def _enter(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Project]:
        """The first layer's input, and a function for any layer's queries, keys and values."""
        raise NotImplementedError

    def _finish(self, x: Tensor, mixed: Tensor, layer: Any) -> Tensor:
        """The rest of a layer, after attention has mixed the values."""
        raise NotImplementedError


class LlamaPath(UnrolledPath):
    def __init__(self, model: Any, decoder_lead: Ids) -> None:
        super().__init__(model, decoder_lead)
        self.layers = model.model.layers
        self.head_size = self.layers[0].self_attn.head_dim

    def _enter(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Project]:
        cos, sin = (part[0, :, None] for part in self.model.model.rotary_emb(x, positions[None]))
        half = self.head_size // 2
        signed_sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)

        def rotate(states: Tensor, norm: Any) -> Tensor:
            heads = states.unflatten(-1, (-1, self.head_size))
            heads = heads if norm is None else rms_norm(heads, norm)
            return (heads * cos).addcmul_(heads.roll(half, -1), signed_sin).flatten(2)

        def project(x: Tensor, layer: Any) -> Sequence[Tensor]:
            self_attention = layer.self_attn
            x = rms_norm(x, layer.input_layernorm)
            q = rotate(self_attention.q_proj(x), getattr(self_attention, "q_norm", None))
            return (
                q,
                rotate(self_attention.k_proj(x), getattr(self_attention, "k_norm", None)),
                self_attention.v_proj(x),
            )

        return x, project

    def _finish(self, x: Tensor, mixed: Tensor, layer: Any) -> Tensor:
        x = plus(layer.self_attn.o_proj(mixed), x)
        mlp = layer.mlp
        normed = rms_norm(x, layer.post_attention_layernorm)
        return plus(mlp.down_proj(activate(mlp.gate_proj(normed), mlp.act_fn).mul_(mlp.up_proj(normed))), x)

    def leave(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.model.model.norm)


class Gpt2Path(UnrolledPath):
    def __init__(self, model: Any, decoder_lead: Ids) -> None:
        super().__init__(model, decoder_lead)
        self.layers = model.transformer.h
        self.head_size = self.layers[0].attn.head_dim

    def _enter(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Project]:
        def project(x: Tensor, layer: Any) -> Sequence[Tensor]:
            return layer.attn.c_attn(layer.ln_1(x)).chunk(3, -1)

        return x + self.model.transformer.wpe(positions), project

    def _finish(self, x: Tensor, mixed: Tensor, layer: Any) -> Tensor:
        x = x + layer.attn.c_proj(mixed.contiguous())
        return x + layer.mlp.c_proj(activate(layer.mlp.c_fc(layer.ln_2(x)), layer.mlp.act))

    def leave(self, x: Tensor) -> Tensor:
        return self.model.transformer.ln_f(x)
