"""Writes a run as a PEFT prompt-tuning adapter, with a card that shows how to use it without us."""

import copy
import pprint
from pathlib import Path
from typing import Any

import jinja2

from bbt_ipt import files, folders, markup, templates
from bbt_ipt.compute import Compute
from bbt_ipt.errors import BbtIptError
from bbt_ipt.models.encoding import MOST_ANSWER_TOKENS, TextEncoder
from bbt_ipt.models.generation import greedy_settings
from bbt_ipt.models.loading import LOADERS, load_encoder
from bbt_ipt.runs import Run
from bbt_ipt.tasks.task import Framing

# With task_type null, PEFT would load the prompt and silently not use it.
TASK_TYPES = {"seq2seq": "SEQ_2_SEQ_LM", "causal": "CAUSAL_LM", "masked": "FEATURE_EXTRACTION"}


def export_adapter(run: Run, folder: Path, compute: Compute) -> Path:
    record = run.record
    if not len(run.prompt):
        raise BbtIptError(f"A {record['method']} run has no soft prompt to export. Export an ist or prompt-tuning run.")
    folders.check_free(folder)
    name = compute.name(record["model"]["name"])
    encoder = load_encoder(name) if isinstance(compute.model, str | None) else compute.local().encoder
    card = _card(run, name, encoder)
    config = {
        "peft_type": "PROMPT_TUNING",
        "task_type": TASK_TYPES[encoder.family],
        "base_model_name_or_path": name,
        "num_virtual_tokens": len(run.prompt),
        "token_dim": run.prompt.shape[1],
        "num_transformer_submodules": 1,
        "inference_mode": True,
    }
    files.write_arrays(folder / "adapter_model.safetensors", {"prompt_embeddings": run.prompt})
    files.write_json(folder / "adapter_config.json", config)
    files.write_text(folder / "README.md", card)
    # The run travels along, so that `predict` reads the adapter too; the path of the user's data does not.
    shared = copy.deepcopy(record)
    shared["rows"]["source"] = None
    Run(shared, run.arrays).write(folder)
    return folder


def _python(value: Any) -> str:
    """A literal that can't end the Markdown fence around it."""
    return pprint.pformat(value, width=110, compact=True, sort_dicts=False).replace("`", r"\x60")


def _card(run: Run, name: str, encoder: TextEncoder) -> str:
    record, framing = run.record, Framing.from_json(run.record["framing"])
    pieces = encoder.pieces(framing.template)
    before = {field: text for text, field in pieces}
    layout = {
        "head": list(encoder.head),
        "tail": list(encoder.tail),
        "pieces": [(text.removesuffix(" "), field, " " * text.endswith(" ")) for text, field in pieces],
        "max_tokens": framing.max_tokens,
        "positions": encoder.limit - len(run.prompt),
    }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(files.DATA / "pages"), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"python": _python, "markdown": markup.markdown, "json": markup.json_line}
    return environment.get_template("adapter-card.md").render(
        record=record,
        framing=framing,
        model=name,
        family=encoder.family,
        loader=LOADERS[encoder.family],
        layout=layout,
        encoder=encoder,
        most_answer_tokens=MOST_ANSWER_TOKENS,
        one_option_a_line=before.get(templates.OPTIONS, "").endswith("\n"),
        greedy=greedy_settings(encoder, framing.max_new_tokens) if framing.kind == "generation" else None,
    )
