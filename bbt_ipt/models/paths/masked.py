"""Fast path for BERT and RoBERTa: the stock model's layers, called on packed rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.paths.answers import AnswerScorer
from bbt_ipt.models.paths.base import Kept, Scored, StagedPath, activate, plus
from bbt_ipt.models.paths.packing import Answers, Contexts, Step, id_tensor


class _Batch(NamedTuple):
    contexts: Contexts
    readers: Tensor
    scorer: AnswerScorer


class BertPath(StagedPath):
    keeps_trees = False

    def size(self, row: Encoded, prompt_length: int, shared: int) -> int:
        return prompt_length + len(row.context)

    def prepare(self, rows: Sequence[Encoded], prompt_length: int, shared: int, width: int) -> _Batch:
        contexts = Contexts(rows, prompt_length, self.device)
        readers: list[int] = []
        answers: Answers = []
        for start, row in zip(contexts.layout.starts, rows, strict=True):
            lengths = {len(answer) for answer in row.answers}
            answers.append(
                [
                    [Step(len(readers) + i, token, 1 / len(ids), len(lengths) > 1) for i, token in enumerate(ids)]
                    for ids in row.answers
                ]
            )
            readers += [start + prompt_length + row.first_mask + i for i in range(max(lengths))]
        return _Batch(contexts, id_tensor(readers, self.device), AnswerScorer(answers, width, self.device))

    def score(self, prompts: Tensor, batch: _Batch) -> Scored:
        apart = self._embed(prompts, batch.contexts)
        x = batch.contexts.join(*apart)
        return self._leave(self._layers(x, batch, slice(None), apart if prompts.numel() else ()), batch)

    def below(self, rows: Sequence[Encoded], first: int) -> list[Kept]:
        batch = self.prepare(rows, 0, 0, max(len(row.answers) for row in rows))
        x = self._layers(batch.contexts.join(*self._embed(self.no_prompt(), batch.contexts)), batch, slice(first))
        return [(states,) for states in batch.contexts.layout.apart(x)]

    def size_above(self, row: Encoded) -> int:
        return len(row.context)

    def above(self, kept: Sequence[Kept], batch: _Batch, first: int, candidates: int) -> Scored:
        x = torch.cat([states for (states,) in kept]).expand(candidates, -1, -1)
        return self._leave(self._layers(x, batch, slice(first, None)), batch)

    def _embed(self, prompts: Tensor, contexts: Contexts) -> tuple[Tensor, Tensor]:
        embeddings = self.model.base_model.embeddings
        first_position = getattr(embeddings, "padding_idx", -1) + 1  # RoBERTa counts from after its padding id
        offsets = embeddings.position_embeddings.weight[first_position : first_position + contexts.layout.width]
        offsets = offsets + embeddings.token_type_embeddings.weight[0]
        return (
            embeddings.LayerNorm(prompts + offsets[: prompts.shape[1]]),
            embeddings.LayerNorm(embeddings.word_embeddings(contexts.ids) + offsets[contexts.token_positions]),
        )

    def _layers(self, x: Tensor, batch: _Batch, which: slice, apart: Sequence[Tensor] = ()) -> Tensor:
        """`apart` is x as prompts and tokens. The model's last layer goes on with the masks alone."""
        layers = self.model.base_model.encoder.layer
        contexts = batch.contexts
        mask = contexts.layout.key_mask(len(x), x.dtype)
        for layer in layers[which]:
            self_attention = layer.attention.self
            out = layer.attention.output
            qkv = [
                contexts.join(*map(part, apart)) if apart else part(x)
                for part in (self_attention.query, self_attention.key, self_attention.value)
            ]
            mixed = contexts.layout.attend(qkv, self_attention.attention_head_size, mask)
            apart = ()
            if layer is layers[-1]:
                x = x.index_select(1, batch.readers)
                mixed = mixed.index_select(1, batch.readers)
            x = out.LayerNorm(plus(out.dense(mixed), x))
            wide = activate(layer.intermediate.dense(x), layer.intermediate.intermediate_act_fn)
            x = layer.output.LayerNorm(plus(layer.output.dense(wide), x))
        return x

    def _leave(self, states: Tensor, batch: _Batch) -> Scored:
        if hasattr(self.model, "cls"):
            head = self.model.cls.predictions
            x = head.transform(states)
        else:
            head = self.model.lm_head
            x = head.layer_norm(F.gelu(head.dense(states)))
        return Scored(batch.scorer(x, head.decoder.weight, head.decoder.bias), batch.scorer.at_forks(states))
