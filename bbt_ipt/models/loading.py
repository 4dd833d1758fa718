"""Finds a model's family and device, and loads it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from bbt_ipt.core.errors import BbtIptError, first_line, hub_advice
from bbt_ipt.core.progress import track
from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.records import Family
from bbt_ipt.models.encoding import TextEncoder
from bbt_ipt.models.frozen import FrozenModel

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
_FEWEST_TOKENS = 5
LOADERS: dict[Family, str] = {
    "seq2seq": "AutoModelForSeq2SeqLM",
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
}


def family_of(config: Any) -> Family:
    kind = config.model_type
    if config.is_encoder_decoder and kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return "seq2seq"
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        return "masked"
    if kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return "causal"
    raise BbtIptError(f"A {kind!r} model is not a sequence-to-sequence, masked or causal language model.")


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.ones(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BbtIptError(f"Cannot use the device {name!r} ({first_line(error)}). Try --device auto.") from error


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return getattr(torch, name)


def model_name(name: str) -> str:
    """A folder's full path, so that what names it can be used from anywhere; or the hub id."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        with track(f"Loading {name}"), quietly():
            yield
    except BbtIptError:
        raise
    except Exception as error:  # the hub's client, tokenizers and quantizers each raise types of their own
        raise BbtIptError(f"Cannot load the model {name!r} ({first_line(error)}). {_advice(error)}") from error


def _advice(error: Exception) -> str:
    if re.search("sentencepiece|tiktoken", str(error), re.I):
        return "It has no tokenizer.json, so more libraries are needed: pip install sentencepiece protobuf tiktoken."
    if isinstance(error, ImportError):
        return "Install the library that it needs, or use a checkpoint that is not quantized."
    return hub_advice(error) or "Give a Hugging Face model id or a folder, with safetensors weights."


def load_tokenizer(name: str, **options: object) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    # Without its files, a tokenizer is made up that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + _FEWEST_TOKENS:
        raise BbtIptError(f"{name} has no tokenizer files. Save its tokenizer there too, with save_pretrained.")
    return tokenizer


def load_weights(loader: str, name: str, **options: object) -> Any:
    # If it finds no safetensors, transformers asks a public service to open a pull request that adds them.
    found = (cached_file(name, file, _raise_exceptions_for_missing_entries=False) for file in _WEIGHT_FILES)
    if not any(found):
        raise BbtIptError(
            f"{name} has no safetensors weights, and pickled ones are never loaded. "
            "If you trust it, load it with transformers, save it with save_pretrained, and give that folder."
        )
    return getattr(transformers, loader).from_pretrained(name, use_safetensors=True, trust_remote_code=False, **options)


def load_encoder(name: str) -> TextEncoder:
    """The tokenizer side alone: no weights are read."""
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        return TextEncoder(load_tokenizer(name), config, family_of(config))


def load_model(name: str, device: str = "auto", dtype: str = "auto") -> FrozenModel:
    target = pick_device(device)
    encoder = load_encoder(name)
    with loading(name), torch.random.fork_rng(devices=[]):
        precision = pick_dtype(dtype, target)
        model, report = load_weights(LOADERS[encoder.family], name, dtype=precision, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise BbtIptError(
            f"{name} has no weights for {missing[0]}, so its scores would be random. "
            "Use a checkpoint with its language-model head."
        )
    model = model.to(target).eval().requires_grad_(False)
    return FrozenModel(model, encoder.tokenizer, encoder.family, model_name(name))


def wrap_model(model: Any, tokenizer: Any = None) -> FrozenModel:
    """A model that the user has loaded. It stays on its device, in its precision."""
    if model.get_output_embeddings() is None:
        raise BbtIptError(
            f"{type(model).__name__} has no language-model head. Load it with {', '.join(LOADERS.values())}."
        )
    if tokenizer is None and not model.name_or_path:
        raise BbtIptError("This model has no name to find its tokenizer by. Pass the tokenizer too.")
    tokenizer = load_encoder(model.name_or_path).tokenizer if tokenizer is None else tokenizer
    name = model_name(model.name_or_path) if model.name_or_path else type(model).__name__
    return FrozenModel(model, tokenizer, family_of(model.config), name)
