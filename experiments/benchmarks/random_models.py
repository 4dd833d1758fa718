"""The default models' real shapes with random weights, made without the network."""

from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.sources import SAMPLES

_SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
_T5 = {"model_type": "t5", "vocab_size": 32128, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
CONFIGS: dict[str, dict[str, Any]] = {
    "google/flan-t5-small": _T5 | {"d_model": 512, "d_ff": 1024, "num_layers": 8, "num_heads": 6},
    "FacebookAI/roberta-base": {"model_type": "roberta", "vocab_size": 50265, "max_position_embeddings": 514},
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
}
OTHER_CONFIGS: dict[str, dict[str, Any]] = {
    "gemma-3-270m": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
}
"""Shapes that are only ever timed with random weights."""


def config_of(name: str) -> Any:
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    return transformers.AutoConfig.for_model(**(CONFIGS | OTHER_CONFIGS)[name], **ids)


def word_tokenizer(*tasks: str) -> Any:
    """A token for each word of the tasks and the samples, which makes rows a little shorter than a real one does."""
    splitter = pre_tokenizers.Whitespace()
    loaded = map(load_task, (*tasks, SAMPLES / "support-tickets", "orders"))
    texts = (text for task in loaded for row in task.pool + task.test for text in (row.text, *row.outputs))
    words = dict.fromkeys([*_SPECIAL.values(), *(word for own in texts for word, _ in splitter.pre_tokenize_str(own))])
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(list(words)[:30_000])}, "<unk>"))
    core.pre_tokenizer = splitter
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **_SPECIAL)


def build(loader: str, config: Any) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return getattr(transformers, loader).from_config(config, dtype=torch.float32).eval().requires_grad_(False)
