"""The rival for examples, as its own users would run it: a PEFT LoRA with gradient checkpointing."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers

from bbt_ipt.core.memory import PeakMemory
from bbt_ipt.models.memory import keep_few_kernels
from bbt_ipt.models.products import has_bfloat16

_BATCH_ROWS = 4
_RANK = 8
_IGNORED = -100


class Trained(NamedTuple):
    answers: list[str]
    seconds: float
    """Of training alone."""
    peak_memory_mb: float
    own_memory_mb: float


def train_and_answer(
    name: str,
    chats: Sequence[list[dict[str, str]]],
    asked: Sequence[list[dict[str, str]]],
    *,
    epochs: float,
    rate: float,
    tokens: int,
    seed: int,
) -> Trained:
    """It learns the last turn of each chat. The rate falls linearly to nothing."""
    with PeakMemory() as peak:
        keep_few_kernels()  # as we do
        torch.manual_seed(seed)
        transformers.logging.disable_progress_bar()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        dtype = torch.bfloat16 if has_bfloat16() else torch.float32  # whichever this processor is quicker in
        base: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        base.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(base, peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear"))
        began = time.perf_counter()
        _train(model, [_labelled(tokenizer, chat) for chat in chats], epochs, rate, seed)
        seconds = time.perf_counter() - began
        answers = _answer(model.merge_and_unload().eval(), tokenizer, asked, tokens)
    return Trained(answers, seconds, peak.megabytes(), peak.own_megabytes())


def _labelled(tokenizer: Any, chat: list[dict[str, str]]) -> tuple[list[int], list[int]]:
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    answer = [*tokenizer.encode(chat[-1]["content"], add_special_tokens=False), tokenizer.eos_token_id]
    return prompt + answer, [_IGNORED] * len(prompt) + answer


def _train(model: Any, rows: list[tuple[list[int], list[int]]], epochs: float, rate: float, seed: int) -> None:
    steps = math.ceil(epochs * len(rows) / _BATCH_ROWS)
    generator = np.random.default_rng(seed)
    order = np.concatenate([generator.permutation(len(rows)) for _ in range(math.ceil(epochs) + 1)])
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=0.0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, steps)
    model.train()
    for numbers in order[: steps * _BATCH_ROWS].reshape(steps, _BATCH_ROWS):
        ids = _padded([rows[number][0] for number in numbers], 0)
        labels = _padded([rows[number][1] for number in numbers], _IGNORED)
        model(input_ids=ids, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def _padded(rows: list[list[int]], filler: int) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=filler)


def _answer(model: Any, tokenizer: Any, asked: Sequence[list[dict[str, str]]], tokens: int) -> list[str]:
    # In bfloat16 torch would copy the output layer for every row of a strided input, and gigabytes would be LoRA's.
    model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0].contiguous())
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(list(asked), add_generation_prompt=True, padding=True, return_tensors="pt")
    made = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, use_cache=True)
    texts = tokenizer.batch_decode(made[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [text.strip() for text in texts]
