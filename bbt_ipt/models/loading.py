"""Finds a model's family and device, and loads it."""

import json
import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from bbt_ipt.core.errors import BbtIptError, first_line, hub_advice
from bbt_ipt.core.progress import log, track
from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.records import Family
from bbt_ipt.core.settings import Loading
from bbt_ipt.models import precision
from bbt_ipt.models.encoding import TextEncoder
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.mapped import HALVES, map_weights
from bbt_ipt.models.memory import is_out_of_memory

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
_FEWEST_TOKENS = 5
_ONE_AT_A_TIME = threading.RLock()  # transformers patches torch while it loads
_TOO_LARGE = "It does not fit in memory: try --quantize int4, or --device-map auto for several GPUs."
_MERGE_FIRST = (
    "Merge it into its model with PEFT's merge_and_unload, save that with save_pretrained, and give that folder."
)
IF_THERE: dict[str, Any] = {
    "_raise_exceptions_for_missing_entries": False,
    "_raise_exceptions_for_connection_errors": False,
}
LOADERS: dict[Family, str] = {
    "seq2seq": "AutoModelForSeq2SeqLM",
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
}
VISION_LOADER = "AutoModelForImageTextToText"


def family_of(config: Any) -> Family:
    kind = config.model_type
    if config.is_encoder_decoder and kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return "seq2seq"
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        return "masked"
    if kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or _is_only_known_with_vision(config):
        return "causal"
    raise BbtIptError(f"A {kind!r} model is not a sequence-to-sequence, masked or causal language model.")


def _is_only_known_with_vision(config: Any) -> bool:
    """Such as Mistral 3. Its language model is then used inside the class that also reads images."""
    kind = config.model_type
    reads_images = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not config.is_encoder_decoder
    return reads_images and kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def loader_for(config: Any) -> str:
    return VISION_LOADER if _is_only_known_with_vision(config) else LOADERS[family_of(config)]


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.ones(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BbtIptError(f"Cannot use the device {name!r} ({first_line(error)}). Try --device auto.") from error


def model_name(name: str) -> str:
    """A folder's full path, so that what names it can be used from anywhere; or the hub id."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        with _ONE_AT_A_TIME, track(f"Loading {name}"), quietly():
            yield
    except BbtIptError:
        raise
    except Exception as error:  # the hub's client, tokenizers and quantizers each raise types of their own
        raise BbtIptError(f"Cannot load the model {name!r} ({first_line(error)}). {_advice(error)}") from error


def _advice(error: Exception) -> str:
    if is_out_of_memory(error) or "dispatched on the CPU" in str(error):
        return _TOO_LARGE
    if type(error).__name__ == "RevisionNotFoundError" or "not a valid git identifier" in str(error):
        return "Give --revision a branch, tag or commit of its repository."
    if re.search("sentencepiece|tiktoken", str(error), re.I):
        return "It has no tokenizer.json, so more libraries are needed: pip install sentencepiece protobuf tiktoken."
    if isinstance(error, ImportError):
        return "Install the library that it needs; for bitsandbytes, pip install '.[quantize]'."
    return hub_advice(error) or "Give a Hugging Face model id or a folder, with safetensors weights."


def load_tokenizer(name: str, **options: object) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    # Without its files, a tokenizer is made up that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + _FEWEST_TOKENS:
        raise BbtIptError(f"{name} has no tokenizer files. Save its tokenizer there too, with save_pretrained.")
    return tokenizer


def check_safetensors(name: str, folder: str = "", revision: str | None = None) -> None:
    # If it finds none, transformers asks a public service to open a pull request that adds them.
    found = (
        cached_file(name, folder + file, revision=revision, _raise_exceptions_for_missing_entries=False)
        for file in _WEIGHT_FILES
    )
    if not any(found):
        raise BbtIptError(
            f"{name} has no safetensors weights, and pickled ones are never loaded. "
            "If you trust it, load it with transformers, save it with save_pretrained, and give that folder."
        )


def load_weights(loader: str, name: str, **options: Any) -> Any:
    check_safetensors(name, revision=options.get("revision"))
    return getattr(transformers, loader).from_pretrained(name, use_safetensors=True, trust_remote_code=False, **options)


def weight_files(name: str, revision: str | None) -> list[str]:
    check_safetensors(name, revision=revision)
    whole, index = _WEIGHT_FILES
    single = cached_file(name, whole, revision=revision, **IF_THERE)
    if single:
        return [single]
    shards = json.loads(Path(cached_file(name, index, revision=revision)).read_bytes())["weight_map"].values()
    return [cached_file(name, shard, revision=revision) for shard in sorted(set(shards))]


def _stored_dtype(name: str, revision: str | None) -> torch.dtype | None:
    """Of the first file's largest tensor, if that is a half precision. A config's own word for it may be wrong."""
    with safe_open(weight_files(name, revision)[0], "pt") as file:
        largest = max(map(file.get_slice, file.keys()), key=lambda tensor: math.prod(tensor.get_shape()))
        return {"BF16": torch.bfloat16, "F16": torch.float16}.get(largest.get_dtype())


def load_config(name: str, revision: str | None) -> Any:
    if revision and Path(name).is_dir():
        raise BbtIptError(f"--revision picks a version on the hub, and {name} is a folder. Leave it out.")
    if cached_file(name, "adapter_config.json", revision=revision, **IF_THERE) and not cached_file(
        name, "config.json", revision=revision, **IF_THERE
    ):
        raise BbtIptError(f"{name} is an adapter, not a whole model. {_MERGE_FIRST}")
    return transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_encoder(name: str, revision: str | None = None) -> TextEncoder:
    """The tokenizer side alone: no weights are read."""
    with loading(name):
        config = load_config(name, revision)
        return TextEncoder(load_tokenizer(name, revision=revision), config, family_of(config))


def load_model(name: str, how: Loading | None = None, loader: str | None = None) -> FrozenModel:
    how = how or Loading()
    target = pick_device(how.device)
    with loading(name), torch.random.fork_rng(devices=[]):
        config = load_config(name, how.revision)
        family = family_of(config)
        tokenizer = load_tokenizer(name, revision=how.revision)
        options = _weight_options(name, how, target, precision.quantization_of(config))
        stored = _stored_dtype(name, how.revision)
        maps = stored in HALVES and options["dtype"] == torch.float32 and "device_map" not in options
        if maps:
            # The other ways to run a mixture of experts would widen all of its experts at once.
            options |= {"dtype": stored, "experts_implementation": "eager"}
        model, report = load_weights(loader or loader_for(config), name, output_loading_info=True, **options)
        if maps:
            map_weights(model)
    missing = sorted(report["missing_keys"])
    if missing:
        raise BbtIptError(
            f"{name} has no weights for {missing[0]}, so its scores would be random. "
            "Use a checkpoint with its language-model head."
        )
    if any(weight.is_meta for weight in model.parameters()):
        raise BbtIptError(f"Part of {name} would be left outside the devices. {_TOO_LARGE}")
    if precision.quantization_of(model.config):
        precision.settle_quantized(model)
        if how.quantize and any(weight.ndim == 3 and "expert" in key for key, weight in model.named_parameters()):
            log.warning("--quantize leaves the experts of %s unquantized, and they are most of its weights.", name)
    frozen = FrozenModel(model.eval().requires_grad_(False), tokenizer, family, model_name(name))
    rounds = how.dtype == "auto" and not frozen.info.quantized and precision.searches_in_bfloat16(model)
    frozen.info = replace(frozen.info, revision=how.revision, search_dtype="bfloat16" if rounds else None)
    return frozen


def _weight_options(name: str, how: Loading, target: torch.device, stored: str | None) -> dict[str, Any]:
    """`stored` is the checkpoint's own quantization."""
    if stored and how.quantize not in (None, stored):
        raise BbtIptError(f"{name} is quantized already, to {stored}. Leave out --quantize.")
    dtype = precision.pick_dtype(how.dtype, target, quantized=bool(stored or how.quantize))
    options: dict[str, Any] = {"dtype": dtype, "revision": how.revision}
    if how.quantize and not stored:
        options["quantization_config"] = precision.quantization_config(how.quantize, dtype)
    if how.device_map or how.quantize or stored or target.type != "cpu":
        options["device_map"] = how.device_map or {"": target}
    return options


def wrap_model(model: Any, tokenizer: Any = None) -> FrozenModel:
    """A model that the user has loaded. It stays on its device, in its precision."""
    if getattr(model, "peft_config", None):
        raise BbtIptError(f"This model carries an adapter, which no saved run could bring along. {_MERGE_FIRST}")
    if model.get_output_embeddings() is None:
        raise BbtIptError(
            f"{type(model).__name__} has no language-model head. Load it with {', '.join(LOADERS.values())}."
        )
    if tokenizer is None and not model.name_or_path:
        raise BbtIptError("This model has no name to find its tokenizer by. Pass the tokenizer too.")
    tokenizer = load_encoder(model.name_or_path).tokenizer if tokenizer is None else tokenizer
    name = model_name(model.name_or_path) if model.name_or_path else type(model).__name__
    return FrozenModel(model, tokenizer, family_of(model.config), name)
