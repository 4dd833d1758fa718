"""Finds a model's family and device, and loads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.models.auto import modeling_auto

from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.progress import track
from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.records import Family
from bbt_ipt.models.encoding import TextEncoder
from bbt_ipt.models.frozen import FrozenModel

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
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise BbtIptError(
            f"Cannot load the model {name!r} ({first_line(error)}). "
            "Give a Hugging Face model id or a folder, with safetensors weights."
        ) from error


def load_encoder(name: str) -> TextEncoder:
    """The tokenizer side alone: no weights are read."""
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return TextEncoder(tokenizer, config, family_of(config))


def load_model(name: str, device: str = "auto", dtype: str = "auto") -> FrozenModel:
    target = pick_device(device)
    encoder = load_encoder(name)
    with loading(name), torch.random.fork_rng(devices=[]):
        model, report = getattr(transformers, LOADERS[encoder.family]).from_pretrained(
            name,
            dtype=pick_dtype(dtype, target),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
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
