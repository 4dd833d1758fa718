"""Fast paths for T5 and BART: the stock model's layers, called on packed rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.paths.answers import AnswerScorer
from bbt_ipt.models.paths.base import Kept, Scored, StagedPath, activate, plus, rms_norm
from bbt_ipt.models.paths.packing import Contexts, Ragged, Trees, additive, per_prompt


class _Batch(NamedTuple):
    contexts: Contexts
    trees: Trees
    scorer: AnswerScorer


class _Memory:
    """The encoder's states, as the decoder's cross-attention reads them.

    A row has few answer tokens and many context tokens. So the key projection is moved onto the
    queries, (q Wk) h instead of q (Wk h), and the value projection is applied after mixing:
    neither ever runs on the context. The states are [K, T, hidden], or [1, T, hidden] if all candidates share them.
    """

    def __init__(self, states: Tensor, contexts: Ragged, answers: Ragged) -> None:
        self._states = contexts.pad(states)
        mask = contexts.key_mask(len(states), states.dtype)
        self._mask = None if mask is None else mask[:, 0]
        self._answers = answers

    def attend(self, queries: Tensor, key: Any, value: Any, heads: int) -> Tensor:
        if {type(key), type(value)} != {torch.nn.Linear}:  # a quantized or adapted layer can only be called
            return self._attend_plainly(queries, key, value, heads)
        hidden = self._states.shape[-1]
        key_weight, value_weight = (layer.weight.view(heads, -1, hidden) for layer in (key, value))
        # A key bias would add the same to all of a query's logits.
        probes = torch.einsum("kthd,hde->kthe", queries.unflatten(-1, (heads, -1)), key_weight)
        # Candidates that share a row's states become more queries of that row, so the states are never copied.
        probes = self._answers.pad(probes).unflatten(0, (-1, len(self._states))).transpose(0, 1)
        logits = probes.flatten(1, 3) @ self._states.mT
        weights = (logits if self._mask is None else logits + self._mask).softmax(-1)
        mixed = self._answers.unpad((weights @ self._states).view(probes.shape).transpose(0, 1).flatten(0, 1))
        values = torch.einsum("kthe,hde->kthd", mixed, value_weight).flatten(2)
        return values if value.bias is None else values + value.bias

    def _attend_plainly(self, queries: Tensor, key: Any, value: Any, heads: int) -> Tensor:
        keys, values = (layer(self._states).unflatten(-1, (heads, -1)) for layer in (key, value))
        queries = self._answers.pad(queries.unflatten(-1, (heads, -1))).unflatten(0, (-1, len(keys)))
        logits = torch.einsum("krthd,rshd->rkths", queries, keys)
        weights = (logits if self._mask is None else logits + self._mask[:, None, None]).softmax(-1)
        return self._answers.unpad(torch.einsum("rkths,rshd->krthd", weights, values).flatten(0, 1)).flatten(2)


class _Seq2SeqPath(StagedPath):
    def prepare(self, rows: Sequence[Encoded], prompt_length: int, shared: int, width: int) -> _Batch:
        trees = Trees.grow([self.decoder_lead] * len(rows), rows, self.device)
        contexts = Contexts(rows, prompt_length, self.device)
        return _Batch(contexts, trees, AnswerScorer(trees.answers, width, self.device))

    def score(self, prompts: Tensor, batch: _Batch) -> Scored:
        x = self._enter(batch.trees).expand(len(prompts), -1, -1)
        return self._leave(self._decode(x, self._encode(prompts, batch.contexts), batch, slice(None)), batch)

    def below(self, rows: Sequence[Encoded], first: int) -> list[Kept]:
        batch = self.prepare(rows, 0, 0, max(len(row.answers) for row in rows))
        encoded = self._encode(self.no_prompt(), batch.contexts)
        x = self._decode(self._enter(batch.trees), encoded, batch, slice(first))
        return list(zip(batch.trees.layout.apart(x), batch.contexts.layout.apart(encoded), strict=True))

    def above(self, kept: Sequence[Kept], batch: _Batch, first: int, candidates: int) -> Scored:
        x, encoded = (torch.cat(parts)[None] for parts in zip(*kept, strict=True))
        return self._leave(self._decode(x.expand(candidates, -1, -1), encoded, batch, slice(first, None)), batch)

    def _encode(self, prompts: Tensor, contexts: Contexts) -> Tensor:
        raise NotImplementedError

    def _enter(self, trees: Trees) -> Tensor:
        """The decoder's input, [1, T, hidden]."""
        raise NotImplementedError

    def _decode(self, x: Tensor, encoded: Tensor, batch: _Batch, layers: slice) -> Tensor:
        raise NotImplementedError

    def _leave(self, x: Tensor, batch: _Batch) -> Scored:
        raise NotImplementedError


class T5Path(_Seq2SeqPath):
    def _enter(self, trees: Trees) -> Tensor:
        return self.model.decoder.embed_tokens(trees.ids)[None]

    def _decode(self, x: Tensor, encoded: Tensor, batch: _Batch, layers: slice) -> Tensor:
        trees = batch.trees
        decoder = self.model.decoder
        memory = _Memory(encoded, batch.contexts.layout, trees.layout)
        depths = trees.layout.pad(trees.depths[None])
        bias = self._bias(decoder, trees.layout.width)[0][:, depths[:, :, None], depths[:, None, :]]
        mask = per_prompt(bias.transpose(0, 1).masked_fill(~trees.visible[:, None], -torch.inf), len(x)).contiguous()
        for block in decoder.block[layers]:
            self_attention, cross, feed_forward = block.layer
            if trees.layout.width == 1:  # a lone token can only attend to itself
                x = x + self_attention.SelfAttention.o(
                    self_attention.SelfAttention.v(rms_norm(x, self_attention.layer_norm))
                )
            else:
                x = x + self._self_attention(self._project(x, self_attention), self_attention, trees.layout, mask)
            attention = cross.EncDecAttention
            queries = attention.q(rms_norm(x, cross.layer_norm))
            x = x + attention.o(memory.attend(queries, attention.k, attention.v, attention.n_heads))
            x = x + self._feed_forward(x, feed_forward)
        return x

    def _leave(self, x: Tensor, batch: _Batch) -> Scored:
        states = rms_norm(x.index_select(1, batch.trees.readers), self.model.decoder.final_layer_norm)
        config = self.model.config
        x = states * config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else states
        return Scored(batch.scorer(x, self.model.lm_head.weight), batch.scorer.at_forks(states))

    def _encode(self, prompts: Tensor, contexts: Contexts) -> Tensor:
        encoder = self.model.encoder
        layout = contexts.layout
        mask = self._bias(encoder, layout.width)
        padding = layout.key_mask(len(prompts), prompts.dtype)
        mask = mask if padding is None else mask + padding
        apart = prompts, encoder.embed_tokens(contexts.ids)
        x = contexts.join(*apart)
        for number, (self_attention, feed_forward) in enumerate(block.layer for block in encoder.block):
            whole = number or not prompts.numel()
            qkv = (
                self._project(x, self_attention)
                if whole
                else [*map(contexts.join, *(self._project(y, self_attention) for y in apart))]
            )
            x = plus(self._self_attention(qkv, self_attention, layout, mask), x)
            x = plus(self._feed_forward(x, feed_forward), x)
        return rms_norm(x, encoder.final_layer_norm)

    @staticmethod
    def _bias(stack: Any, length: int) -> Tensor:
        return stack.block[0].layer[0].SelfAttention.compute_bias(length, length).contiguous()

    @staticmethod
    def _project(x: Tensor, layer: Any) -> list[Tensor]:
        attention = layer.SelfAttention
        x = rms_norm(x, layer.layer_norm)
        return [attention.q(x), attention.k(x), attention.v(x)]

    def _self_attention(self, qkv: Sequence[Tensor], layer: Any, layout: Ragged, mask: Tensor) -> Tensor:
        return layer.SelfAttention.o(layout.attend(qkv, self.model.config.d_kv, mask, scale=1.0))

    @staticmethod
    def _feed_forward(x: Tensor, layer: Any) -> Tensor:
        dense = layer.DenseReluDense
        x = rms_norm(x, layer.layer_norm)
        if hasattr(dense, "wi"):
            return dense.wo(activate(dense.wi(x), dense.act))
        return dense.wo(activate(dense.wi_0(x), dense.act).mul_(dense.wi_1(x)))


class BartPath(_Seq2SeqPath):
    def _enter(self, trees: Trees) -> Tensor:
        decoder = self.model.model.decoder
        return self._position(decoder, decoder.embed_tokens(trees.ids), trees.depths)[None]

    def _decode(self, x: Tensor, encoded: Tensor, batch: _Batch, layers: slice) -> Tensor:
        trees = batch.trees
        memory = _Memory(encoded, batch.contexts.layout, trees.layout)
        mask = additive(trees.visible[:, None], len(x), x.dtype)
        for layer in self.model.model.decoder.layers[layers]:
            x = self._self_attention(x, layer, trees.layout, mask)
            cross = layer.encoder_attn
            mixed = memory.attend(cross.q_proj(x) * cross.scaling, cross.k_proj, cross.v_proj, cross.num_heads)
            x = self._feed_forward(layer.encoder_attn_layer_norm(x + cross.out_proj(mixed)), layer)
        return x

    def _leave(self, x: Tensor, batch: _Batch) -> Scored:
        states = x.index_select(1, batch.trees.readers)
        scores = batch.scorer(states, self.model.lm_head.weight, self.model.final_logits_bias[0])
        return Scored(scores, batch.scorer.at_forks(states))

    def _encode(self, prompts: Tensor, contexts: Contexts) -> Tensor:
        encoder = self.model.model.encoder
        layout = contexts.layout
        mask = layout.key_mask(len(prompts), prompts.dtype)
        x = self._position(encoder, contexts.join(prompts, encoder.embed_tokens(contexts.ids)), layout.positions)
        for layer in encoder.layers:
            x = self._feed_forward(self._self_attention(x, layer, layout, mask), layer)
        return x

    @staticmethod
    def _position(stack: Any, x: Tensor, positions: Tensor) -> Tensor:
        table = stack.embed_positions
        return stack.layernorm_embedding(x + table.weight[positions + table.offset])

    @staticmethod
    def _self_attention(x: Tensor, layer: Any, layout: Ragged, mask: Tensor | None) -> Tensor:
        self_attention = layer.self_attn
        mixed = layout.attend(
            (self_attention.q_proj(x), self_attention.k_proj(x), self_attention.v_proj(x)),
            self_attention.head_dim,
            mask,
        )
        return layer.self_attn_layer_norm(plus(self_attention.out_proj(mixed), x))

    @staticmethod
    def _feed_forward(x: Tensor, layer: Any) -> Tensor:
        return layer.final_layer_norm(plus(layer.fc2(activate(layer.fc1(x), layer.activation_fn)), x))
