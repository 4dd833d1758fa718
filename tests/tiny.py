"""Tiny random models and made-up tasks. Nothing is downloaded, and nothing depends on a library's seeding."""

import csv
import json
import re
import zlib

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WORDS = re.findall(r"\w+", "good bad fine awful great poor red green blue film meal trip was very the yes no")
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
CHAT = "<s>system: be brief</s><s>user: {{ messages[0].content }}</s><s>assistant:"
TURNS = (
    "{% for turn in messages %}<s>{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def tokenizer(frame, chat=False):
    """Byte-level, with a few whole words."""
    vocabulary = {token: n for n, token in enumerate(SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    for word in [*WORDS, "Options", "OPTIONS", "Answer"]:
        vocabulary |= {word: len(vocabulary), f"Ġ{word}": len(vocabulary) + 1}
    core = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single=frame, special_tokens=[("<s>", 0), ("</s>", 2)])
    names = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token", "mask_token"), SPECIALS, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT if chat else None, **names)


BERT = dict(
    hidden_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=24,
    max_position_embeddings=200,
)
LLAMA = BERT | dict(num_key_value_heads=1, head_dim=8)
T5 = dict(d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=3, decoder_start_token_id=1)
BART = dict(d_model=16, max_position_embeddings=200, decoder_start_token_id=2, scale_embedding=True) | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in dict(layers=2, attention_heads=2, ffn_dim=24).items()
}
# name: (model type, family, config, whether a fast path knows it)
ARCHITECTURES = {
    "flan": ("t5", "seq2seq", T5 | dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False), True),
    "t5": ("t5", "seq2seq", T5, True),
    "mt5": ("mt5", "seq2seq", T5, True),
    "bart": ("bart", "seq2seq", BART, True),
    "pegasus": ("pegasus", "seq2seq", BART, False),
    "bert": ("bert", "masked", BERT, True),
    "roberta": ("roberta", "masked", BERT, True),
    "xlm-roberta": ("xlm-roberta", "masked", BERT, True),
    "convbert": ("convbert", "masked", BERT | dict(embedding_size=16), False),
    "gpt2": ("gpt2", "causal", dict(n_embd=16, n_layer=2, n_head=2, n_positions=200), True),
    "llama-chat": ("llama", "causal", LLAMA, True),
    "qwen2": ("qwen2", "causal", LLAMA, True),
    "qwen3": ("qwen3", "causal", LLAMA, True),
    "mistral": ("mistral", "causal", LLAMA | dict(sliding_window=None), True),
    "mistral-window": ("mistral", "causal", LLAMA | dict(sliding_window=8), True),
    "bloom": ("bloom", "causal", dict(hidden_size=16, n_layer=2, n_head=2), False),
    "opt": ("opt", "causal", BERT | dict(ffn_dim=24, word_embed_proj_dim=16), True),
}
LOADERS = {
    "seq2seq": "AutoModelForSeq2SeqLM",
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
}


def build(name):
    kind, family, settings, _ = ARCHITECTURES[name]
    frame = "$A" if family == "causal" else "$A </s>" if "t5" in kind else "<s> $A </s>"
    words = tokenizer(frame, chat=name.endswith("chat"))
    return _seeded(name, kind, family, words, settings), words


def _seeded(name, kind, family, words, settings):
    ids = dict(vocab_size=len(words), bos_token_id=0, pad_token_id=1, eos_token_id=2)
    model = getattr(transformers, LOADERS[family]).from_config(
        transformers.AutoConfig.for_model(kind, **ids, **settings)
    )
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if weight is model.get_input_embeddings().weight:
                key = name
            noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(weight.shape)
            is_gain = weight.dim() == 1 and key.endswith("weight")
            weight.copy_(torch.tensor(is_gain + noise * (0.3 if weight.dim() > 1 else 0.1)))
    return model.eval()


def save(name, folder):
    for part in build(name):
        part.save_pretrained(folder)
    return str(folder)


def save_talker(folder):
    """A chat model that reads whole conversations, with sizes that llama.cpp takes."""
    words = tokenizer("$A")
    words.chat_template = TURNS
    sizes = LLAMA | dict(hidden_size=32, intermediate_size=64, head_dim=16, max_position_embeddings=512)
    model = _seeded("talker", "llama", "causal", words, sizes)
    for part in (model, words):
        part.save_pretrained(folder)
    return str(folder)


def save_sentence_encoder(folder, pooling, prefix=None, dense=False):
    """With the files that sentence-transformers writes."""
    save("bert", folder)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Dense": "Dense"} if dense else {})
    settings = {
        "modules.json": [
            {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": 16,
            "pooling_mode_mean_tokens": False,
            f"pooling_mode_{pooling}": True,
        },
        "2_Dense/config.json": {
            "in_features": 16,
            "out_features": 8,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
        "config_sentence_transformers.json": {"prompts": {"query": prefix} if prefix else {}},
        "sentence_bert_config.json": {"max_seq_length": 32},
    }
    for name, content in settings.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    weight = torch.tensor(np.random.RandomState(0).standard_normal((8, 16)) * 0.2, dtype=torch.float32)
    save_file({"linear.weight": weight, "linear.bias": torch.full((8,), 0.1)}, folder / "2_Dense/model.safetensors")
    return str(folder)


def reviews(count=60, labels=("good", "bad"), seed=0):
    generator = np.random.RandomState(seed)
    clues = (["great", "fine"], ["awful", "poor"], ["red", "blue"])
    return [
        {
            "text": f"the {generator.choice(['film', 'meal', 'trip'])} {n} was{' very' * (n % 3)} "
            + str(generator.choice(clues[n % len(labels)])),
            "label": labels[n % len(labels)],
        }
        for n in range(count)
    ]


def questions(count=30):
    colours = ["red", "green", "very blue", "very red"]
    return [
        {"input": f"the {colours[n % 2]} film {n}", "output": colours[n % 2], "options": colours[: 2 + n % 3]}
        for n in range(count)
    ]


def rewrites(count=30):
    return [{"input": f"the trip {n} was {WORDS[n % 6]}", "output": f"{WORDS[n % 6]} {n}"} for n in range(count)]


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def intents(labels=24, each=6):
    """Too many labels to list. A text names its own by two words."""
    pairs = [(a, b) for a in WORDS[:6] for b in WORDS[6:12]][:labels]
    return [
        {"text": f"{a} {b} {a} {b} {WORDS[12 + n % 5]} {n}", "label": f"{a}_{b}"} for n in range(each) for a, b in pairs
    ]


def prompts(count=30):
    return [{"prompt": f"the {WORDS[9 + n % 3]} {n} was {WORDS[n % 6]}", "number": n} for n in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
