"""The path for any architecture: the model's own forward pass, on rows that need no padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from bbt_ipt.models.encoding import Encoded, outer_scale
from bbt_ipt.models.paths.answers import normalize
from bbt_ipt.models.paths.base import Scored, ScoringPath
from bbt_ipt.models.paths.packing import fork, id_tensor
from bbt_ipt.models.tokenizing import Ids


def embed(model: Any, ids: Tensor) -> Tensor:
    """Embeddings as `inputs_embeds` wants them."""
    return model.get_input_embeddings()(ids) * outer_scale(model.config)


class _Batch(NamedTuple):
    """It lies on the device, so that scoring copies nothing up. A sequence is a row with one stem of its answers."""

    feed: tuple[Tensor, ...]
    places: tuple[Tensor, Tensor, Tensor]
    """For each token of each answer: its sequence, its position there, and its id. All are [rows, C, tokens]."""
    weights: Tensor
    absent: Tensor
    forks: tuple[Tensor, Tensor]
    """For each row, the sequence and the position of its state."""
    sequences: int


class PlainPath(ScoringPath):
    equal_lengths_only = True
    averages_tokens = False

    def prepare(self, rows: Sequence[Encoded], prompt_length: int, shared: int, width: int) -> _Batch:
        starts = self._starts(rows)
        longest = max(len(answer) for row in rows for answer in row.answers)
        places = np.zeros((3, len(rows), width, longest), int)
        weights = np.zeros((len(rows), width, longest), "f4")
        for n, row in enumerate(rows):
            for c, (answer, (sequence, first)) in enumerate(zip(row.answers, starts[n], strict=True)):
                places[:, n, c, : len(answer)] = [sequence] * len(answer), range(first, first + len(answer)), answer
                weights[n, c, : len(answer)] = 1 / len(answer) if self.averages_tokens or width == 1 else 1
        forks = [(start[0][0], start[0][1] + fork(row.answers)) for row, start in zip(rows, starts, strict=True)]
        sequence, position, token = torch.from_numpy(places).to(self.device)
        weighed = torch.from_numpy(weights).to(self.device)
        at_row, at_fork = id_tensor(forks, self.device).T
        feed = self._feed(rows)
        count = 1 + max(sequence for start in starts for sequence, _ in start)
        return _Batch(feed, (sequence, position, token), weighed, weighed[..., 0] == 0, (at_row, at_fork), count)

    def score(self, prompts: Tensor, batch: _Batch) -> Scored:
        # A model that is spread over several devices may answer on any of them.
        logits, states = (
            output.to(self.device).unflatten(0, (-1, batch.sequences)) for output in self._outputs(prompts, batch)
        )
        (sequence, position, token), (at_row, at_fork) = batch.places, batch.forks
        picked = logits[:, sequence, position, token].float() - logits.float().logsumexp(-1)[:, sequence, position]
        totals = (picked.masked_fill(batch.weights == 0, 0) * batch.weights).sum(-1)
        return Scored(normalize(totals.masked_fill(batch.absent, -torch.inf)), states[:, at_row, at_fork])

    def adapted_positions(self, rows: Sequence[Encoded]) -> tuple[int, int] | None:
        """If an adapter acts on only some: the sequences in the batch, and how many of their last positions."""
        return None

    def _starts(self, rows: Sequence[Encoded]) -> list[list[tuple[int, int]]]:
        """By row and answer, the sequence and the position among the outputs that predict its first token."""
        numbers = {stem: number for number, stem in enumerate(_stems(rows))}
        return [[(numbers[n, answer[:-1]], 0) for answer in row.answers] for n, row in enumerate(rows)]

    def _feed(self, rows: Sequence[Encoded]) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _outputs(self, prompts: Tensor, batch: _Batch) -> list[Tensor]:
        """The logits and the last hidden states, each [K * sequences, positions, ...]."""
        raise NotImplementedError

    def _pad(self, sequences: Sequence[Ids]) -> Tensor:
        longest = max(map(len, sequences))
        return id_tensor([ids + (0,) * (longest - len(ids)) for ids in sequences], self.device)

    def _prompted(self, prompts: Tensor, ids: Tensor) -> Tensor:
        """[K * sequences, length, hidden]"""
        tokens = embed(self.model, ids).to(prompts.device).repeat(len(prompts), 1, 1)
        return torch.cat([prompts.repeat_interleave(len(ids), 0), tokens], 1)


def _stems(rows: Sequence[Encoded]) -> list[tuple[int, Ids]]:
    """The distinct answers without their last token: all that a left-to-right model must read."""
    return list(dict.fromkeys((n, answer[:-1]) for n, row in enumerate(rows) for answer in row.answers))


class PlainSeq2Seq(PlainPath):
    def size(self, row: Encoded, prompt_length: int, shared: int) -> int:
        return (prompt_length + len(row.context) + max(map(len, row.answers))) * len(_stems([row]))

    def _feed(self, rows: Sequence[Encoded]) -> tuple[Tensor, ...]:
        owners, stems = zip(*_stems(rows), strict=True)
        leads = self._pad([self.decoder_lead + stem for stem in stems])
        return self._pad([row.context for row in rows]), id_tensor(owners, self.device), leads

    def _outputs(self, prompts: Tensor, batch: _Batch) -> list[Tensor]:
        contexts, owners, leads = batch.feed
        encoded = self.model.get_encoder()(inputs_embeds=self._prompted(prompts, contexts))[0].to(self.device)
        memory = BaseModelOutput(last_hidden_state=encoded.unflatten(0, (-1, len(contexts)))[:, owners].flatten(0, 1))
        ids = leads.repeat(len(prompts), 1)
        made = self.model(encoder_outputs=memory, decoder_input_ids=ids, use_cache=False, output_hidden_states=True)
        return [output[:, len(self.decoder_lead) - 1 :] for output in (made.logits, made.decoder_hidden_states[-1])]


class PlainCausal(PlainPath):
    size = PlainSeq2Seq.size

    def adapted_positions(self, rows: Sequence[Encoded]) -> tuple[int, int]:
        return len(_stems(rows)), max(len(answer) for row in rows for answer in row.answers)

    def _feed(self, rows: Sequence[Encoded]) -> tuple[Tensor, ...]:
        return (self._pad([rows[number].context + stem for number, stem in _stems(rows)]),)

    def _outputs(self, prompts: Tensor, batch: _Batch) -> list[Tensor]:
        (ids,), needed = batch.feed, batch.weights.shape[2]
        if prompts.shape[1]:
            feed = {"inputs_embeds": self._prompted(prompts, ids)}
        else:
            feed = {"input_ids": ids.repeat(len(prompts), 1)}
        made = self.model(**feed, use_cache=False, logits_to_keep=needed, output_hidden_states=True)
        # Some models ignore logits_to_keep, so the slice is taken again.
        return [output[:, -needed:] for output in (made.logits, made.hidden_states[-1])]


class PlainMasked(PlainPath):
    averages_tokens = True

    def _starts(self, rows: Sequence[Encoded]) -> list[list[tuple[int, int]]]:
        first = min(row.first_mask for row in rows)
        return [[(n, row.first_mask - first)] * len(row.answers) for n, row in enumerate(rows)]

    def _feed(self, rows: Sequence[Encoded]) -> tuple[Tensor, ...]:
        masks = range(min(row.first_mask for row in rows), max(r.first_mask + max(map(len, r.answers)) for r in rows))
        return self._pad([row.context for row in rows]), id_tensor(masks, self.device)

    def _outputs(self, prompts: Tensor, batch: _Batch) -> list[Tensor]:
        contexts, masks = batch.feed
        made = self.model(inputs_embeds=self._prompted(prompts, contexts), output_hidden_states=True)
        return [output.to(self.device)[:, prompts.shape[1] + masks] for output in (made.logits, made.hidden_states[-1])]
