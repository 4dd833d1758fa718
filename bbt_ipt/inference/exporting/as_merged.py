"""A run as a whole model, with its changes in the weights."""

import copy
from pathlib import Path

from transformers import GenerationConfig

from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.settings import Loading
from bbt_ipt.inference.exporting import cards
from bbt_ipt.inference.exporting.export import Export, trying
from bbt_ipt.models.generation import greedy_settings
from bbt_ipt.models.loading import load_model
from bbt_ipt.models.places import add_to_weights
from bbt_ipt.store import folders
from bbt_ipt.tuning.methods import find_method


def write(export: Export, folder: Path) -> None:
    record, framing = export.run.record, export.run.record.framing
    export.check_only_weights("merged")
    if not (export.factors or (export.run.solution.weights and find_method(record.method).changes_model)):
        raise BbtIptError(f"A {record.method} run changes no weights of a language model. Export a run of ist.")
    if record.model.quantized:
        raise BbtIptError("A LoRA can't be merged into quantized weights without changing it. Use --format peft.")
    with folders.filling(folder) as scratch:
        with trying("transformers", "Use --format peft."):
            merged = copy.deepcopy((export.model if export.factors else export.with_own_weights).model)
            add_to_weights(merged, export.factors)
            encoder, lead = export.model.encoder, export.model.encoder.decoder_lead
            if merged.can_generate():
                starts = dict(zip(("decoder_start_token_id", "forced_bos_token_id"), lead, strict=False))
                greedy = greedy_settings(encoder, framing.max_new_tokens or 32, framing.multiline)
                merged.generation_config = GenerationConfig(**greedy, **starts)
            merged.save_pretrained(scratch)
            encoder.tokenizer.save_pretrained(scratch)
            del merged
            how = Loading(device=str(export.model.device), dtype=str(export.info.dtype))
            export.check_same(load_model(str(scratch), how))
        files.write_text(scratch / "README.md", cards.of_weights(export, "merged", "."))
