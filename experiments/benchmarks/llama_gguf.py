"""Writes a model of Llama's family with a byte-level tokenizer as a GGUF file, for the benchmarks and the tests."""

import json
from collections.abc import Callable
from pathlib import Path

import gguf
import torch
import transformers

Change = Callable[[str, torch.Tensor], torch.Tensor]


def convert(name: str | Path, path: Path, *, splitting: str = "smollm", change: Change | None = None) -> str:
    """`splitting` is llama.cpp's name for how the tokenizer divides a text into words."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, name, splitting)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for place, weight in model.named_parameters():
        if "q_proj" in place or "k_proj" in place:  # llama.cpp rotates neighbouring pairs, and transformers halves
            weight = weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).flatten(0, 2)
        written = change(place, weight) if change else weight
        writer.add_tensor(str(names.get_name(place, (".weight",))), written.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def _add_tokenizer(writer: gguf.GGUFWriter, name: str | Path, splitting: str) -> None:
    words = transformers.AutoTokenizer.from_pretrained(name)
    core = json.loads(words.backend_tokenizer.to_str())
    special = {token["content"] for token in core["added_tokens"] if token["special"]}
    tokens = words.convert_ids_to_tokens(list(range(len(words))))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_add_bos_token(False)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if own in special else gguf.TokenType.NORMAL for own in tokens])
    writer.add_token_merges([" ".join(pair) for pair in core["model"].get("merges", ())] or ["n o"])  # it needs one
    writer.add_bos_token_id(words.bos_token_id)
    writer.add_eos_token_id(words.eos_token_id)
    if words.chat_template:
        writer.add_chat_template(words.chat_template)
