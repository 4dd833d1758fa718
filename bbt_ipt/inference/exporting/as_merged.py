"""A run as a whole model, with its changes in the weights."""

import copy
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import cached_file

from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import track
from bbt_ipt.core.settings import Loading
from bbt_ipt.inference.exporting import cards
from bbt_ipt.inference.exporting.export import Export, trying
from bbt_ipt.models.generation import greedy_settings
from bbt_ipt.models.loading import IF_THERE, VISION_LOADER, load_model
from bbt_ipt.models.mapped import as_stored
from bbt_ipt.models.places import add_to_weights
from bbt_ipt.store import folders
from bbt_ipt.tuning.methods import find_method

_KEPT_FILES = ("tokenizer.model", "spiece.model", "preprocessor_config.json", "processor_config.json")


def write(export: Export, folder: Path) -> None:
    record = export.run.record
    export.check_only_weights("merged")
    if not (export.factors or (export.run.solution.weights and find_method(record.method).changes_model)):
        raise BbtIptError(f"A {record.method} run changes no weights of a language model. Export a run of ist.")
    if record.model.quantized:
        raise BbtIptError("A LoRA can't be merged into quantized weights without changing it. Use --format peft.")
    with folders.filling(folder) as scratch:
        with trying("transformers", "Use --format peft."), track("Writing the merged model"):
            source = export.as_users_load_it if export.factors else export.with_own_weights
            with TemporaryDirectory(dir=scratch) as on_disk:
                merged = _copy_on_disk(source.model, Path(on_disk))
                add_to_weights(merged, export.factors)
                if merged.can_generate():
                    merged.generation_config = _generation_config(export)
                merged.save_pretrained(scratch)
                del merged
            _save_tokenizer(export, scratch)
            loader = VISION_LOADER if hasattr(source.model.config, "vision_config") else None
            export.check_same(load_model(str(scratch), Loading(device="cpu"), loader))
        files.write_text(scratch / "README.md", cards.of_weights(export, "merged", "."))


def _copy_on_disk(model: Any, folder: Path) -> Any:
    """Its weights are mapped files, so the copy takes no memory that the system can't take back, and none of a GPU."""
    copies = {}
    for number, weight in enumerate(model.parameters()):
        mapped = torch.from_file(str(folder / str(number)), shared=True, size=weight.numel(), dtype=weight.dtype)
        copies[id(weight)] = torch.nn.Parameter(mapped.view(weight.shape).copy_(as_stored(weight)), requires_grad=False)
    return copy.deepcopy(model, copies)


def _generation_config(export: Export) -> GenerationConfig:
    encoder = export.model.encoder
    framing = export.run.record.framing
    starts = dict(zip(("decoder_start_token_id", "forced_bos_token_id"), encoder.decoder_lead, strict=False))
    return GenerationConfig(**greedy_settings(encoder, framing.max_new_tokens or 32, framing.multiline), **starts)


def _save_tokenizer(export: Export, folder: Path) -> None:
    """transformers no longer writes a SentencePiece model, which llama.cpp's converter and Ollama read."""
    export.model.encoder.tokenizer.save_pretrained(folder)
    for name in _KEPT_FILES:
        with suppress(OSError, ValueError):  # a model that the user has built has no files
            original = cached_file(export.info.name, name, revision=export.info.revision, **IF_THERE)
            if original and not (folder / name).exists():
                shutil.copyfile(original, folder / name)
