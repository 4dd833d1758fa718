"""Fast paths for Llama-like models and GPT-2: the stock model's layers, called on packed rows.

The prompt, and the tokens that all rows begin with (a chat template's header, say), run once for
each prompt. Every row then attends to their keys and values.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from bbt_ipt.models.encoding import Encoded, Ids
from bbt_ipt.models.paths.answers import AnswerScorer
from bbt_ipt.models.paths.base import Kept, Scored, StagedPath, activate, plus, rms_norm
from bbt_ipt.models.paths.packing import Ragged, Trees, additive, by_head, common_length, id_tensor


class _Batch(NamedTuple):
    trees: Trees
    scorer: AnswerScorer


class _Above(NamedTuple):
    """Each row's last token and the tree of its answers."""

    batch: _Batch
    positions: Tensor
    visible: Tensor
    """[rows, 1, 1, tree, text + tree]"""

    @property
    def scorer(self) -> AnswerScorer:
        return self.batch.scorer


class Prefix(NamedTuple):
    prompts: int
    length: int
    keys_and_values: list[tuple[Tensor, Tensor]]


class CausalPath(StagedPath):
    layers: Any
    head_size: int

    def shared_tokens(self, rows: Sequence[Encoded]) -> Ids:
        # Each row keeps its last token: that one predicts the answer.
        return rows[0].context[: common_length([row.context[:-1] for row in rows])]

    def size(self, row: Encoded, prompt_length: int, shared: int) -> int:
        return super().size(row, 0, 0) - shared

    def prepare(self, rows: Sequence[Encoded], prompt_length: int, shared: int, width: int) -> _Batch:
        trees = Trees.grow([row.context[shared:] for row in rows], rows, self.device)
        return _Batch(trees, AnswerScorer(trees.answers, width, self.device))

    def begin(self, prompts: Tensor, shared: Tensor) -> Prefix:
        x = torch.cat([prompts, self.model.get_input_embeddings()(shared).expand(len(prompts), -1, -1)], 1)
        prefix = Prefix(len(prompts), x.shape[1], [])
        if prefix.length:
            x, project = self._enter(x, torch.arange(prefix.length, device=self.device))
            for layer in self.layers:
                q, k, v = project(x, layer)
                prefix.keys_and_values.append((k, v))
                if layer is not self.layers[-1]:
                    x = self._finish(x, self._attend_causally(q, k, v), layer)
        return prefix

    def _attend_causally(self, *qkv: Tensor) -> Tensor:
        q, k, v = (by_head(x, self.head_size) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)

    def score(self, prefix: Prefix, batch: _Batch) -> Scored:
        return self._scored(self._layers(prefix, batch.trees, lambda number, x, qkv: None), batch)

    def _layers(self, prefix: Prefix, trees: Trees, watch: Callable[[int, Tensor, Sequence[Tensor]], None]) -> Tensor:
        """The last layer's output at the positions that are read."""
        x = self.model.get_input_embeddings()(trees.ids).expand(prefix.prompts, -1, -1)
        mask = additive(F.pad(trees.visible, (prefix.length, 0), value=True)[:, None], prefix.prompts, x.dtype)
        x, project = self._enter(x, trees.depths + prefix.length)
        for number, layer in enumerate(self.layers):
            shared = prefix.keys_and_values[number] if prefix.length else None
            watch(number, x, qkv := project(x, layer))
            mixed = trees.layout.attend(qkv, self.head_size, mask, prefix=shared)
            if layer is self.layers[-1]:
                x, mixed = x.index_select(1, trees.readers), mixed.index_select(1, trees.readers)
            x = self._finish(x, mixed, layer)
        return x

    def _scored(self, x: Tensor, batch: _Batch) -> Scored:
        states, head = self.leave(x), self.model.lm_head
        return Scored(batch.scorer(states, head.weight, head.bias), batch.scorer.at_forks(states))

    def prefill(
        self, prefix: Prefix, shared: int, rows: Sequence[Encoded], keep: Callable[[int, Tensor, Tensor], None]
    ) -> Tensor:
        """Reads the contexts after their `shared` tokens, and gives the next token's logits [K * rows, vocabulary].

        `keep` gets each layer's number, keys and values, as [K * rows, heads, positions, head].
        """
        one_reader = [row._replace(answers=((0,),)) for row in rows]
        trees = Trees.grow([row.context[shared:] for row in rows], one_reader, self.device)

        def watch(number: int, x: Tensor, qkv: Sequence[Tensor]) -> None:
            pair = [trees.layout.pad(side) for side in qkv[1:]]
            for side, lead in enumerate(prefix.keys_and_values[number] if prefix.length else ()):
                pair[side] = torch.cat([lead.repeat_interleave(len(rows), 0), pair[side]], 1)
            keep(number, *(by_head(side, self.head_size) for side in pair))

        return self.model.lm_head(self.leave(self._layers(prefix, trees, watch))).flatten(0, 1)

    def step(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """Reads one more token of each sequence. `attend` takes a layer's number and its queries, keys and values."""
        x, project = self._enter(self.model.get_input_embeddings()(tokens)[None], positions)
        for number, layer in enumerate(self.layers):
            x = self._finish(x, attend(number, *project(x, layer)), layer)
        return self.model.lm_head(self.leave(x))[0]

    def walk(
        self, ids: Tensor, positions: Tensor, shared: int, layout: Ragged
    ) -> tuple[Tensor, Callable[[Tensor, int], Tensor]]:
        """For `shared` tokens and then rows that go on from them: the first layer's input, and what runs a layer."""
        x, project = self._enter(self.model.get_input_embeddings()(ids)[None], positions)
        visible = torch.ones(1, 1, layout.width, shared + layout.width, dtype=torch.bool, device=self.device)
        mask = additive(visible.tril(shared), 1, x.dtype)

        def advance(x: Tensor, number: int) -> Tensor:
            qkv = project(x, self.layers[number])
            lead, own = [side[:, :shared] for side in qkv], [side[:, shared:] for side in qkv]
            mixed = layout.attend(own, self.head_size, mask, prefix=lead[1:])
            mixed = torch.cat([self._attend_causally(*lead), mixed], 1) if shared else mixed
            return self._finish(x, mixed, self.layers[number])

        return x, advance

    def below(self, rows: Sequence[Encoded], first: int) -> list[Kept]:
        """For each row: what enters `first` from its last token on, and the text's [S, layers, 2, keys]."""
        shared = self.shared_tokens(rows)
        prefix = self.begin(self.no_prompt(), id_tensor(shared, self.device))
        trees = Trees.grow([row.context[len(shared) :] for row in rows], rows, self.device)
        entering, pairs = [], []

        def watch(number: int, x: Tensor, qkv: Sequence[Tensor]) -> None:
            if number >= first:
                entering.append(x[0])
                pairs.append(torch.stack(list(qkv[1:]), -2)[0])

        self._layers(prefix, trees, watch)
        common = [torch.stack(pair, -2)[0] for pair in prefix.keys_and_values[first:]]
        lead, lengths = [torch.stack(common, 1)] if common else [], trees.layout.lengths
        kept: list[Kept] = []
        for row, x, own in zip(rows, entering[0].split(lengths), torch.stack(pairs, 1).split(lengths), strict=True):
            text = len(row.context) - len(shared) - 1
            kept.append((x[text:].clone(), torch.cat([*lead, own[:text]])))
        return kept

    def prepare_above(self, rows: Sequence[Encoded], width: int) -> _Above:
        trees = Trees.grow([row.context[-1:] for row in rows], rows, self.device)
        lengths = [len(row.context) - 1 for row in rows]
        offsets = [length for length, nodes in zip(lengths, trees.layout.lengths, strict=True) for _ in range(nodes)]
        in_text = torch.arange(max(lengths), device=self.device) < id_tensor(lengths, self.device)[:, None, None]
        visible = torch.cat([in_text.expand(-1, trees.layout.width, -1), trees.visible], -1)
        batch = _Batch(trees, AnswerScorer(trees.answers, width, self.device))
        return _Above(batch, trees.depths + id_tensor(offsets, self.device), visible[:, None, None])

    def above(self, kept: Sequence[Kept], batch: _Above, first: int, candidates: int) -> Scored:
        x = torch.cat([own for own, _ in kept]).expand(candidates, -1, -1)
        texts = pad_sequence([text for _, text in kept], batch_first=True).unflatten(-1, (-1, self.head_size))
        _, project = self._enter(x, batch.positions)
        for layer, text in zip(self.layers[first:], texts.unbind(2), strict=True):
            x = self._finish(x, self._attend_beside(project(x, layer), text, batch), layer)
        return self._scored(x, batch.batch)

    def _attend_beside(self, qkv: Sequence[Tensor], text: Tensor, batch: _Above) -> Tensor:
        """Every candidate attends to its own tree, and to the one copy of its row's text."""
        layout, (text_keys, text_values) = batch.batch.trees.layout, text.unbind(2)
        shape = (-1, layout.rows, layout.width, text_keys.shape[2])
        q = layout.pad(qkv[0]).reshape(*shape, qkv[0].shape[-1] // qkv[1].shape[-1], self.head_size)
        k, v = (layout.pad(x).reshape(*shape, self.head_size) for x in qkv[1:])
        logits = [torch.einsum("krthgd,rshd->krhgts", q, text_keys), torch.einsum("krthgd,krshd->krhgts", q, k)]
        weights = (torch.cat(logits, -1) * self.head_size**-0.5).masked_fill(~batch.visible, -torch.inf).softmax(-1)
        to_text, to_tree = weights.split([text.shape[1], layout.width], -1)
        mixed = torch.einsum("krhgts,rshd->krthgd", to_text, text_values)
        mixed = mixed + torch.einsum("krhgts,krshd->krthgd", to_tree, v)
        return layout.unpad(mixed.flatten(3).flatten(0, 1))

    def _enter(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Callable[[Tensor, Any], Sequence[Tensor]]]:
        """The first layer's input, and a function for any layer's queries, keys and values."""
        raise NotImplementedError

    def _finish(self, x: Tensor, mixed: Tensor, layer: Any) -> Tensor:
        """The rest of a layer, after attention has mixed the values."""
        raise NotImplementedError

    def leave(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class LlamaPath(CausalPath):
    def __init__(self, model: Any, decoder_lead: Ids) -> None:
        super().__init__(model, decoder_lead)
        self.layers = model.model.layers
        self.head_size = self.layers[0].self_attn.head_dim

    def _enter(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Callable[[Tensor, Any], Sequence[Tensor]]]:
        cos, sin = (part[0, :, None] for part in self.model.model.rotary_emb(x, positions[None]))
        half = self.head_size // 2
        signed_sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)

        def rotate(states: Tensor, norm: Any) -> Tensor:
            heads = states.unflatten(-1, (-1, self.head_size))
            heads = heads if norm is None else rms_norm(heads, norm)
            return (heads * cos).addcmul_(heads.roll(half, -1), signed_sin).flatten(2)

        def project(x: Tensor, layer: Any) -> Sequence[Tensor]:
            own, x = layer.self_attn, rms_norm(x, layer.input_layernorm)
            q = rotate(own.q_proj(x), getattr(own, "q_norm", None))
            return q, rotate(own.k_proj(x), getattr(own, "k_norm", None)), own.v_proj(x)

        return x, project

    def _finish(self, x: Tensor, mixed: Tensor, layer: Any) -> Tensor:
        x = plus(layer.self_attn.o_proj(mixed), x)
        mlp, normed = layer.mlp, rms_norm(x, layer.post_attention_layernorm)
        return plus(mlp.down_proj(activate(mlp.gate_proj(normed), mlp.act_fn).mul_(mlp.up_proj(normed))), x)

    def leave(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.model.model.norm)


class Gpt2Path(CausalPath):
    def __init__(self, model: Any, decoder_lead: Ids) -> None:
        super().__init__(model, decoder_lead)
        self.layers = model.transformer.h
        self.head_size = self.layers[0].attn.head_dim

    def _enter(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Callable[[Tensor, Any], Sequence[Tensor]]]:
        def project(x: Tensor, layer: Any) -> Sequence[Tensor]:
            return layer.attn.c_attn(layer.ln_1(x)).chunk(3, -1)

        return x + self.model.transformer.wpe(positions), project

    def _finish(self, x: Tensor, mixed: Tensor, layer: Any) -> Tensor:
        x = x + layer.attn.c_proj(mixed.contiguous())
        return x + layer.mlp.c_proj(activate(layer.mlp.c_fc(layer.ln_2(x)), layer.mlp.act))

    def leave(self, x: Tensor) -> Tensor:
        return self.model.transformer.ln_f(x)
