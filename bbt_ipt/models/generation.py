"""Greedy generation for a batch of rows under one prompt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from bbt_ipt.core.records import Generated
from bbt_ipt.models.encoding import Encoded, TextEncoder
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.paths.plain import embed


def greedy_settings(encoder: TextEncoder, max_new_tokens: int) -> dict[str, Any]:
    """Spelled out, because a checkpoint's own (BART's beams and n-gram ban) would fill any gap."""
    stops = sorted({*encoder.answer_end, encoder.tokenizer.eos_token_id} - {None})
    return {
        "max_new_tokens": max_new_tokens,
        "do_sample": False,
        "num_beams": 1,
        "min_length": 0,
        "no_repeat_ngram_size": 0,
        "repetition_penalty": 1.0,
        "eos_token_id": stops,
        "pad_token_id": stops[0],
    }


def generate_batch(
    model: Any, encoder: TextEncoder, prompt: Tensor, rows: Sequence[Encoded], max_new_tokens: int
) -> list[Generated]:
    device, lead = prompt.device, encoder.decoder_lead
    sequences = [torch.cat([prompt, embed(model, id_tensor(row.context, device))]) for row in rows]
    # generate() takes a causal model's positions from the mask, so here padding can go on the left.
    side = "left" if encoder.family == "causal" else "right"
    ones = [torch.ones(len(sequence), dtype=torch.long, device=device) for sequence in sequences]
    decoder = {"decoder_input_ids": id_tensor(lead, device).expand(len(rows), -1)} if lead else {}
    settings = greedy_settings(encoder, max_new_tokens)
    output = model.generate(
        inputs_embeds=pad_sequence(sequences, batch_first=True, padding_side=side),
        attention_mask=pad_sequence(ones, batch_first=True, padding_side=side),
        generation_config=GenerationConfig(**settings),
        **decoder,
    )
    texts = encoder.tokenizer.batch_decode(output[:, len(lead) :], skip_special_tokens=True)
    ended = torch.isin(output[:, len(lead) :], id_tensor(settings["eos_token_id"], output.device)).any(1).tolist()
    return [Generated(text.strip(), not has_ended) for text, has_ended in zip(texts, ended, strict=True)]
