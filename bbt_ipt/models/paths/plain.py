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
from bbt_ipt.models.paths.base import Scored, ScoringPath
from bbt_ipt.models.paths.packing import fork, id_tensor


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

    def score(self, prompts: Tensor, batch: Any) -> Scored:
        rows, width = batch
        all_logits, all_states = (self._by_answer(rows, own) for own in self._outputs(prompts, rows))
        scores = []
        for row, logits in zip(rows, all_logits, strict=True):
            reduce = torch.mean if self.averages_tokens or width == 1 else torch.sum
            totals = [reduce(_pick(x, answer), -1) for x, answer in zip(logits, row.answers, strict=True)]
            scores.append(F.pad(torch.stack(totals, -1), (0, width - len(totals)), value=-torch.inf))
        states = [own[0][:, fork(row.answers)] for row, own in zip(rows, all_states, strict=True)]
        return Scored(normalize(torch.stack(scores, 1)), torch.stack(states, 1))

    def adapted_positions(self, rows: Sequence[Encoded]) -> tuple[int, int] | None:
        """If an adapter acts on only some: the sequences in the batch, and how many of their last positions."""
        return None

    def _outputs(self, prompts: Tensor, rows: Sequence[Encoded]) -> list[Tensor]:
        """The logits and the last hidden states, each [sequences * K, positions, ...]."""
        raise NotImplementedError

    def _by_answer(self, rows: Sequence[Encoded], outputs: Tensor) -> list[list[Tensor]]:
        """By row and answer, the outputs [K, positions, ...] that begin at the answer's first token."""
        stems = _stems(rows)
        of_stem = dict(zip(stems, outputs.unflatten(0, (len(stems), -1)), strict=True))
        return [[of_stem[n, answer[:-1]] for answer in row.answers] for n, row in enumerate(rows)]

    def _pad(self, sequences: Sequence[Ids]) -> Tensor:
        return pad_sequence([id_tensor(ids, self.device) for ids in sequences], batch_first=True)

    def _prompted(self, prompts: Tensor, sequences: Sequence[Ids]) -> Tensor:
        """[sequences * K, length, hidden]"""
        tokens = embed(self.model, self._pad(sequences)).repeat_interleave(len(prompts), 0)
        return torch.cat([prompts.repeat(len(sequences), 1, 1), tokens], 1)


def _stems(rows: Sequence[Encoded]) -> list[tuple[int, Ids]]:
    """The distinct answers without their last token: all that a left-to-right model must read."""
    return list(dict.fromkeys((n, answer[:-1]) for n, row in enumerate(rows) for answer in row.answers))


class PlainSeq2Seq(PlainPath):
    def size(self, row: Encoded, prompt_length: int, shared: int) -> int:
        return (prompt_length + len(row.context) + max(map(len, row.answers))) * len(_stems([row]))

    def _outputs(self, prompts: Tensor, rows: Sequence[Encoded]) -> list[Tensor]:
        stems = _stems(rows)
        embeds = self._prompted(prompts, [row.context for row in rows])
        encoded = self.model.get_encoder()(inputs_embeds=embeds)[0].unflatten(0, (len(rows), -1))
        memory = BaseModelOutput(last_hidden_state=encoded[[number for number, _ in stems]].flatten(0, 1))
        ids = self._pad([self.decoder_lead + stem for _, stem in stems]).repeat_interleave(len(prompts), 0)
        made = self.model(encoder_outputs=memory, decoder_input_ids=ids, use_cache=False, output_hidden_states=True)
        return [own[:, len(self.decoder_lead) - 1 :] for own in (made.logits, made.decoder_hidden_states[-1])]


class PlainCausal(PlainPath):
    size = PlainSeq2Seq.size

    def adapted_positions(self, rows: Sequence[Encoded]) -> tuple[int, int]:
        return len(_stems(rows)), max(len(answer) for row in rows for answer in row.answers)

    def _outputs(self, prompts: Tensor, rows: Sequence[Encoded]) -> list[Tensor]:
        embeds = self._prompted(prompts, [rows[number].context + stem for number, stem in _stems(rows)])
        _, needed = self.adapted_positions(rows)
        made = self.model(inputs_embeds=embeds, use_cache=False, logits_to_keep=needed, output_hidden_states=True)
        # Some models ignore logits_to_keep, so the slice is taken again.
        return [own[:, -needed:] for own in (made.logits, made.hidden_states[-1])]


class PlainMasked(PlainPath):
    averages_tokens = True

    def _outputs(self, prompts: Tensor, rows: Sequence[Encoded]) -> list[Tensor]:
        embeds = self._prompted(prompts, [row.context for row in rows])
        made = self.model(inputs_embeds=embeds, output_hidden_states=True)
        return [own[:, prompts.shape[1] :] for own in (made.logits, made.hidden_states[-1])]

    def _by_answer(self, rows: Sequence[Encoded], outputs: Tensor) -> list[list[Tensor]]:
        by_row = zip(rows, outputs.unflatten(0, (len(rows), -1)), strict=True)
        return [[own[:, row.first_mask :]] * len(row.answers) for row, own in by_row]
