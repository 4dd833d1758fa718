"""What the engine is timed against: a loop over PEFT's forward pass, as a careful user would write it.

It gets our token ids ready-made, in batches of similar length. Labels of one token are read from one pass. For longer
ones, a sequence-to-sequence model's encoder still runs once a row, and a causal model's once for each distinct stem.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft import PromptTuningConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Inputs
from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.peft_files import TASK_TYPES
from bbt_ipt.models.tokenizing import Ids

_BATCH_ROWS = {"cpu": 8}


class _Batch(NamedTuple):
    arguments: dict[str, Tensor]
    places: tuple[Tensor, Tensor]
    """Where the answers' tokens are predicted: sequences [S, 1] and positions [S, tokens]."""


class ReferenceLoops:
    def __init__(self, model: FrozenModel, inputs: Inputs, prompt_length: int) -> None:
        if inputs.kind != "classification":
            raise BbtIptError("The reference loops need a classification task.")
        rows = model.encoder.encode(inputs, prompt_length)
        self._frozen = model
        self._family = model.info.family
        self._prompt_length = prompt_length
        self._answers = rows[0].answers
        stems = {answer[:-1] for answer in self._answers}
        self._stems = sorted(own for own in stems if not any(own == other[: len(own)] != other for other in stems))
        self._stems = [()] if self._family == "masked" else self._stems
        order = sorted(range(len(rows)), key=lambda number: len(rows[number].context))
        size = _BATCH_ROWS.get(model.device.type, 64)
        self._original_order = torch.tensor(order).argsort()
        self._batches = [self._batch([rows[n] for n in order[at : at + size]]) for at in range(0, len(rows), size)]
        config = PromptTuningConfig(
            task_type=TASK_TYPES[self._family], num_virtual_tokens=prompt_length, num_transformer_submodules=1
        )
        self._peft = get_peft_model(model.model, config).eval()
        self._head = next(child for name, child in model.model.named_children() if name in ("lm_head", "cls"))

    def _padded(self, sequences: Sequence[Ids]) -> Tensor:
        return pad_sequence([torch.tensor(own) for own in sequences], batch_first=True).to(self._frozen.device)

    def _batch(self, rows: Sequence[Encoded]) -> _Batch:
        pairs = [(row, stem) for row in rows for stem in self._stems]
        lead = self._frozen.encoder.decoder_lead
        texts = [row.context + stem for row, stem in pairs] if self._family == "causal" else [r.context for r in rows]
        arguments = {"input_ids": self._padded(texts), "attention_mask": self._padded([(1,) * len(t) for t in texts])}
        places = {"masked": [row.first_mask for row, _ in pairs], "causal": [len(row.context) - 1 for row, _ in pairs]}
        first = torch.tensor(places.get(self._family, [0] * len(pairs))) + self._prompt_length
        if self._family == "seq2seq":
            arguments["decoder_input_ids"] = self._padded([lead + stem for _, stem in pairs])
            first[:] = len(lead) - 1
        positions = first[:, None] + torch.arange(max(map(len, self._answers)))
        last = arguments.get("decoder_input_ids", arguments["input_ids"]).shape[1] - 1
        positions = positions.clamp(max=last + self._prompt_length * (self._family != "seq2seq"))
        return _Batch(arguments, (torch.arange(len(pairs))[:, None], positions))

    @torch.inference_mode()
    def score(self, prompts: Tensor, only_answers: bool = False) -> Tensor:
        """With `only_answers`, the head is applied only where an answer is read, as BBT's code does."""
        scores = []
        for prompt in prompts:
            self._peft.prompt_encoder["default"].embedding.weight.copy_(prompt)
            scores.append(torch.cat([self._read(self._logits(batch, only_answers)) for batch in self._batches]))
        return torch.stack(scores).cpu()[:, self._original_order]

    def _logits(self, batch: _Batch, only_answers: bool) -> Tensor:
        arguments: dict[str, Any] = batch.arguments | ({} if self._family == "masked" else {"use_cache": False})
        hooks = [self._head.register_forward_pre_hook(lambda _, x: x[0][batch.places])] if only_answers else []
        if self._family == "seq2seq" and len(self._stems) > 1:
            decoder = self._frozen.model.get_decoder()
            hooks.append(decoder.register_forward_pre_hook(self._for_each_stem, with_kwargs=True))
        try:
            logits = self._peft(**arguments).logits
        finally:
            for hook in hooks:
                hook.remove()
        return logits if only_answers else logits[batch.places]

    def _for_each_stem(self, decoder: Any, given: tuple, named: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        shared = ("encoder_hidden_states", "encoder_attention_mask")
        return given, named | {name: named[name].repeat_interleave(len(self._stems), 0) for name in shared}

    def _read(self, logits: Tensor) -> Tensor:
        odds = logits.float().log_softmax(-1).unflatten(0, (-1, len(self._stems)))
        totals = []
        for answer in self._answers:
            stem = next((n for n, own in enumerate(self._stems) if own[: len(answer) - 1] == answer[:-1]), 0)
            tokens = odds[:, stem, range(len(answer)), answer]
            totals.append(tokens.mean(-1) if self._family == "masked" else tokens.sum(-1))
        return torch.stack(totals, -1).log_softmax(-1)
