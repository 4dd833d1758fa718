"""A run as a PEFT adapter: a LoRA or a soft prompt, with the tokenizer and the run's own files."""

from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from bbt_ipt.core import files, templates
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.quiet import quietly
from bbt_ipt.inference.exporting import cards
from bbt_ipt.inference.exporting.export import Export, trying
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.peft_files import write_lora, write_prompt
from bbt_ipt.store import folders
from bbt_ipt.tuning.methods import find_method
from bbt_ipt.tuning.methods.lora import sharing_weights


def write(export: Export, folder: Path) -> None:
    record = export.run.record
    solution = export.run.solution
    is_readout = solution.readout and not solution.readout.tuned_weight and not solution.weights
    if not (export.factors or record.prompt_length or is_readout):
        if solution.weights and find_method(record.method).changes_model:
            raise BbtIptError(
                f"A {record.method} run changes all weights, which no adapter holds. Use --format merged."
            )
        raise BbtIptError(f"A {record.method} run has no soft prompt or LoRA to export. Export a run of ist.")
    with folders.filling(folder) as scratch:
        with quietly():
            export.model.encoder.tokenizer.save_pretrained(scratch)
        if export.factors or record.prompt_length:
            write_adapter(export, scratch)
            _try(export, scratch)
        files.write_text(scratch / "README.md", cards.of_adapter(export))
        export.shared_run().write(scratch)  # so that `predict` reads the folder too


def write_adapter(export: Export, folder: Path) -> None:
    if not export.factors:
        return write_prompt(folder, export.run.solution.adaptation.values[0], export.info)
    is_turned = isinstance(export.as_users_load_it.model.get_submodule(next(iter(export.factors))), Conv1D)
    activation = {"alora_invocation_tokens": [_closing_token(export)]} if export.is_activated else {}
    write_lora(folder, export.factors, export.info, fan_in_fan_out=is_turned, **activation)


def _closing_token(export: Export) -> int:
    encoder = export.model.encoder
    framing = export.run.record.framing
    closing = encoder.plain(encoder.pieces(framing.template)[-1][0].removesuffix(" "))
    closing = closing + encoder.ends(framing.chat_frame)[1]
    if not closing:
        raise BbtIptError(
            "An activated LoRA starts at the template's closing words, and this run's has none. "
            f"Tune with a --template such as '{templates.TEXT}\\nAnswer:'."
        )
    return closing[-1]


def loaded_on(model: Any, folder: Path) -> Any:
    import peft

    return peft.PeftModel.from_pretrained(model, folder).eval()


def _try(export: Export, folder: Path) -> None:
    model = export.as_users_load_it
    family = export.info.family
    needs_more = export.is_activated or export.run.solution.readout or export.run.solution.calibration
    other = "--format merged" if export.factors and not needs_more else "`bbt-ipt predict`"
    with trying("PEFT", f"Use {other}."):
        loaded = loaded_on(sharing_weights(model.model), folder)
        if export.factors and not export.is_activated:
            return export.check_same(export.like_the_model(loaded.get_base_model()))
        ids = id_tensor([model.encoder.plain("the film was good") + model.encoder.tail], model.device)
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        lead = {"decoder_input_ids": id_tensor([model.encoder.decoder_lead], ids.device)} if family == "seq2seq" else {}
        if not loaded(**given, **lead).logits.isfinite().all():
            raise ValueError("its outputs are not finite")
        if family != "masked":
            loaded.generate(**given, max_new_tokens=2, min_length=0, do_sample=False, num_beams=1)
