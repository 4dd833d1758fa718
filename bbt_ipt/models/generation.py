"""Generation by the stock model's own loop, for any architecture."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessor

from bbt_ipt.models.encoding import TextEncoder
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.paths.plain import embed
from bbt_ipt.models.picking import Answer, pick_tokens
from bbt_ipt.models.tokenizing import Ids


def greedy_settings(encoder: TextEncoder, max_new_tokens: int, multiline: bool) -> dict[str, Any]:
    """Spelled out for those who load an export, because a checkpoint's own (BART's beams) would fill any gap."""
    stops = encoder.stops(multiline)
    return {
        "max_new_tokens": encoder.most_new_tokens(max_new_tokens),
        "do_sample": False,
        "num_beams": 1,
        "min_length": 0,
        "no_repeat_ngram_size": 0,
        "repetition_penalty": 1.0,
        "eos_token_id": stops,
        "pad_token_id": stops[0],
    }


class _Picking(LogitsProcessor):
    """Leaves the stock loop only the token that we pick, so that every path samples alike."""

    def __init__(self, answers: Sequence[Answer], stops: Sequence[int], dtype: torch.dtype) -> None:
        self._answers = answers
        self._stops = stops
        self._dtype = dtype

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        tokens = pick_tokens(scores.float(), self._answers, self._dtype)
        for number, answer in enumerate(self._answers):
            if answer.is_over(self._stops):
                tokens[number] = self._stops[0]
            else:
                answer.add(tokens[number])
        return torch.full_like(scores, -torch.inf).scatter_(1, id_tensor(tokens, scores.device)[:, None], 0.0)


def _feed(model: Any, lead: Sequence[int], prompt: Tensor, contexts: Sequence[Ids]) -> dict[str, Tensor]:
    """generate() takes a causal model's positions from the mask, so here padding can go on the left."""
    pad = partial(pad_sequence, batch_first=True, padding_side="right" if lead else "left")
    sequences = [id_tensor(context, prompt.device) for context in contexts]
    name = "input_ids"
    if len(prompt):
        sequences = [torch.cat([prompt, embed(model, ids)]) for ids in sequences]
        name = "inputs_embeds"
    ones = [torch.ones(len(sequence), dtype=torch.long, device=prompt.device) for sequence in sequences]
    decoder = {"decoder_input_ids": id_tensor(lead, prompt.device).expand(len(contexts), -1)} if lead else {}
    return {name: pad(sequences), "attention_mask": pad(ones), **decoder}


def _bare(model: Any, lead: Sequence[int], stops: Sequence[int], **settings: Any) -> Any:
    """Nothing of the checkpoint's own settings may count."""
    bare = copy.copy(model)
    start = lead[0] if lead else None
    bare.generation_config = GenerationConfig(
        eos_token_id=list(stops), pad_token_id=stops[0], decoder_start_token_id=start, **settings
    )
    return bare


def generate_batch(
    model: Any, lead: Sequence[int], prompt: Tensor, answers: Sequence[Answer], stops: Sequence[int]
) -> None:
    """Writes the answers' tokens. `lead` is what a decoder begins with."""
    most = max(answer.decoding.max_new_tokens for answer in answers)
    _bare(model, lead, stops, max_new_tokens=most).generate(
        **_feed(model, lead, prompt, [answer.context for answer in answers]),
        logits_processor=[_Picking(answers, stops, model.dtype)],
    )


def ignores_padding(model: Any, lead: Sequence[int], no_prompt: Tensor) -> bool:
    """Whether a row is answered the same beside a longer one. Some recurrent models take no mask."""
    bare = _bare(model, lead, [0], max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    short = (5, 6, 7)
    long = (8, 9, 10, 11, 12, 13, 14, 15)
    alone, padded = (
        bare.generate(**_feed(model, lead, no_prompt, contexts)).logits[0][0].float()
        for contexts in ([short], [short, long])
    )
    rounding = 1e-3 if model.dtype == torch.float32 else 0.1
    return bool((alone - padded).abs().max() <= rounding * alone.std())
