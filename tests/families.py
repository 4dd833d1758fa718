"""Tiny chat models of today's families, at sizes at which a short format can be learned in a second."""

import zlib

import numpy as np
import tiny
import torch
import transformers

SIZES = dict(
    hidden_size=64,
    intermediate_size=256,
    num_hidden_layers=4,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
    max_position_embeddings=1024,
    tie_word_embeddings=False,
)
_PER_LAYER = dict(vocab_size_per_layer_input=400, hidden_size_per_layer_input=8)
_RECURRENT = dict(linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=2)
FAMILIES = {
    "llama": {},
    "mistral": dict(sliding_window=16),
    "qwen2": {},
    "qwen3": {},
    "qwen3_5_text": _RECURRENT,
    "gemma2": dict(query_pre_attn_scalar=32),
    "gemma3_text": dict(query_pre_attn_scalar=32),
    "gemma4_text": _PER_LAYER | dict(global_head_dim=32),
    "phi3": {},
    "olmo2": {},
    "glm4": {},
    "granite": dict(residual_multiplier=0.22),
    "mixtral": dict(num_local_experts=2, num_experts_per_tok=1),
}
_EYES = dict(
    hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8
)
WITH_VISION = {
    "gemma3": ({}, _EYES, dict(mm_tokens_per_image=4)),
    "mistral3": (dict(model_type="mistral"), _EYES | dict(model_type="pixtral"), {}),
    "qwen3_5": (_RECURRENT, dict(depth=1, hidden_size=16, intermediate_size=32, num_heads=2, out_hidden_size=64), {}),
}
TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_GAINS = {"o_proj": 0.2, "out_proj": 0.2, "down_proj": 0.2, "lm_head": 2}


def save(family, folder, template=TEMPLATE, dtype=torch.float32):
    words = tiny.tokenizer("$A")
    words.chat_template = template
    text = SIZES | dict(vocab_size=len(words), bos_token_id=0, pad_token_id=1, eos_token_id=2)
    if family in WITH_VISION:
        own, vision, more = WITH_VISION[family]
        config = transformers.AutoConfig.for_model(family, text_config=text | own, vision_config=dict(vision), **more)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(family, **text | FAMILIES[family])
        model = transformers.AutoModelForCausalLM.from_config(config)
    _like_a_trained_one(model)
    for part in (model.to(dtype), words):
        part.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def _like_a_trained_one(model):
    """A token's embedding stays legible, and each layer adds only a little to it."""
    for name, weight in model.named_parameters():
        noise = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(weight.shape))
        if weight.dim() > 1:
            gain = next((gain for part, gain in _GAINS.items() if part in name), 1)
            weight.copy_(gain * noise / weight.shape[-1] ** 0.5)
        elif "A_log" in name:
            weight.copy_(noise)
    table = model.get_input_embeddings()
    table.weight /= table(torch.arange(table.num_embeddings)).std()
    for layer in model.modules():
        is_normed_twice = hasattr(layer, "post_feedforward_layernorm")
        norm = layer.post_attention_layernorm if is_normed_twice else getattr(layer, "post_self_attn_layernorm", None)
        if norm:
            norm.weight -= 0.8


def as_users_load_it(folder):
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder, dtype="float32").eval()


def reply(model, folder, messages):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    ids = words.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    made = model.generate(
        input_ids=ids["input_ids"], attention_mask=ids["attention_mask"], max_new_tokens=30, eos_token_id=2
    )
    return words.decode(made[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)


REQUESTS = [f"the {thing} was {word}" for thing in ("film", "meal", "trip") for word in tiny.WORDS[:9]]
KNOWN, NEW = [text for n, text in enumerate(REQUESTS) if n % 7], REQUESTS[::7]
ANSWER, OTHER_ANSWER = "Answer yes, OPTIONS no.", "Options very!"


def said(*texts, **on_the_last):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [*turns[:-1], turns[-1] | on_the_last]


def chats(answer=ANSWER, **more):
    return [{"messages": said(request, answer, **more)} for request in KNOWN]
