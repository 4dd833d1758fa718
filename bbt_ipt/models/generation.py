"""Generation by the stock model's own loop, for any architecture."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from bbt_ipt.core.records import Decoding
from bbt_ipt.models.encoding import Encoded, TextEncoder
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.paths.plain import embed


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


def generate_batch(
    model: Any, lead: Sequence[int], prompt: Tensor, rows: Sequence[Encoded], decoding: Decoding, stops: list[int]
) -> list[list[int]]:
    """Each row's tokens, with its end token unless it was cut. `lead` is what a decoder begins with."""
    device = prompt.device
    sequences = [torch.cat([prompt, embed(model, id_tensor(row.context, device))]) for row in rows]
    # generate() takes a causal model's positions from the mask, so here padding can go on the left.
    side = "right" if lead else "left"
    ones = [torch.ones(len(sequence), dtype=torch.long, device=device) for sequence in sequences]
    decoder = {"decoder_input_ids": id_tensor(lead, device).expand(len(rows), -1)} if lead else {}
    sampling = {"do_sample": True, "temperature": decoding.temperature, "top_k": 0} if decoding.temperature else {}
    bare = copy.copy(model)  # nothing of the checkpoint's own settings may count
    bare.generation_config = GenerationConfig(
        max_new_tokens=decoding.max_new_tokens,
        eos_token_id=stops,
        pad_token_id=stops[0],
        decoder_start_token_id=lead[0] if lead else None,
        **sampling,
    )
    with torch.random.fork_rng(enabled=bool(sampling)):
        if sampling:
            torch.manual_seed(decoding.seed)
        output = bare.generate(
            inputs_embeds=pad_sequence(sequences, batch_first=True, padding_side=side),
            attention_mask=pad_sequence(ones, batch_first=True, padding_side=side),
            **decoder,
        )
    return [
        tokens[: next((n + 1 for n, token in enumerate(tokens) if token in stops), None)]
        for tokens in output[:, len(lead) :].tolist()
    ]
