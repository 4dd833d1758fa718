"""The path for any architecture: the model's own forward pass, on rows that need no padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from bbt_ipt.models.encoding import Encoded, Ids, outer_scale
from bbt_ipt.models.paths.answers import normalize
from bbt_ipt.models.paths.base import ScoringPath
from bbt_ipt.models.paths.packing import id_tensor


def embed(model: Any, ids: Tensor) -> Tensor:
    """Embeddings as `inputs_embeds` wants them."""
    return model.get_input_embeddings()(ids) * outer_scale(model.config)


def _pick(logits: Tensor, answer: Ids) -> Tensor:
    """The log-probability of each token of the answer, from logits [K, at least its length, vocabulary]."""
    tokens = id_tensor(answer, logits.device).expand(len(logits), -1)
    return logits[:, : len(answer)].float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


class PlainPath(ScoringPath):
    equal_lengths_only = True
    averages_tokens = False

    def prepare(self, rows: Sequence[Encoded], prompt_length: int, shared: int, width: int) -> Any:
        return rows, width

    def score(self, prompts: Tensor, batch: Any) -> Tensor:
        rows, width = batch
        scores = []
        for row, logits in zip(rows, self._logits(prompts, rows), strict=True):
            reduce = torch.mean if self.averages_tokens or width == 1 else torch.sum
            totals = [reduce(_pick(x, answer), -1) for x, answer in zip(logits, row.answers, strict=True)]
            scores.append(F.pad(torch.stack(totals, -1), (0, width - len(totals)), value=-torch.inf))
        return normalize(torch.stack(scores, 1))

    def _logits(self, prompts: Tensor, rows: Sequence[Encoded]) -> list[list[Tensor]]:
        """By row and answer, the logits [K, positions, vocabulary] that begin at the answer's first token."""
        raise NotImplementedError

    def _pad(self, sequences: Sequence[Ids]) -> Tensor:
        return pad_sequence([id_tensor(ids, self.device) for ids in sequences], batch_first=True)

    def _prompted(self, prompts: Tensor, sequences: Sequence[Ids]) -> Tensor:
        """[sequences * K, length, hidden]"""
        tokens = embed(self.model, self._pad(sequences)).repeat_interleave(len(prompts), 0)
        return torch.cat([prompts.repeat(len(sequences), 1, 1), tokens], 1)


def _stems(rows: Sequence[Encoded]) -> list[tuple[int, Ids]]:
    """The distinct answers without their last token: all that a left-to-right model must read."""
    return list(dict.fromkeys((n, answer[:-1]) for n, row in enumerate(rows) for answer in row.answers))


def _by_answer(rows: Sequence[Encoded], logits: Tensor) -> list[list[Tensor]]:
    stems = _stems(rows)
    of_stem = dict(zip(stems, logits.unflatten(0, (len(stems), -1)), strict=True))
    return [[of_stem[n, answer[:-1]] for answer in row.answers] for n, row in enumerate(rows)]


class PlainSeq2Seq(PlainPath):
    def size(self, row: Encoded, prompt_length: int, shared: int) -> int:
        return (prompt_length + len(row.context) + max(map(len, row.answers))) * len(_stems([row]))

    def _logits(self, prompts: Tensor, rows: Sequence[Encoded]) -> list[list[Tensor]]:
        stems = _stems(rows)
        embeds = self._prompted(prompts, [row.context for row in rows])
        encoded = self.model.get_encoder()(inputs_embeds=embeds)[0].unflatten(0, (len(rows), -1))
        states = encoded[[number for number, _ in stems]].flatten(0, 1)
        ids = self._pad([self.decoder_lead + stem for _, stem in stems]).repeat_interleave(len(prompts), 0)
        logits = self.model(
            encoder_outputs=BaseModelOutput(last_hidden_state=states), decoder_input_ids=ids, use_cache=False
        ).logits
        return _by_answer(rows, logits[:, len(self.decoder_lead) - 1 :])


class PlainCausal(PlainPath):
    size = PlainSeq2Seq.size

    def _logits(self, prompts: Tensor, rows: Sequence[Encoded]) -> list[list[Tensor]]:
        embeds = self._prompted(prompts, [rows[number].context + stem for number, stem in _stems(rows)])
        needed = embeds.shape[1] - prompts.shape[1] - len(rows[0].context) + 1
        # Some models ignore logits_to_keep, so the slice is taken again.
        logits = self.model(inputs_embeds=embeds, use_cache=False, logits_to_keep=needed).logits
        return _by_answer(rows, logits[:, -needed:])


class PlainMasked(PlainPath):
    averages_tokens = True

    def _logits(self, prompts: Tensor, rows: Sequence[Encoded]) -> list[list[Tensor]]:
        logits = self.model(inputs_embeds=self._prompted(prompts, [row.context for row in rows])).logits
        return [
            [own[:, prompts.shape[1] + row.first_mask :]] * len(row.answers)
            for row, own in zip(rows, logits.unflatten(0, (len(rows), -1)), strict=True)
        ]
