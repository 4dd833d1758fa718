"""Writes a run as a PEFT adapter, with a card that shows how to use it without us."""

import pprint
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jinja2

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core import files, markup, templates
from bbt_ipt.core.adaptation import Adapters
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.records import PART_SEPARATOR
from bbt_ipt.inference import plain_route
from bbt_ipt.inference.peft_files import peft_adapter
from bbt_ipt.models.encoding import MOST_ANSWER_TOKENS, TextEncoder
from bbt_ipt.models.generation import greedy_settings
from bbt_ipt.models.loading import LOADERS
from bbt_ipt.store import folders
from bbt_ipt.store.runs import Run
from bbt_ipt.tasks.task import Row
from bbt_ipt.tuning.reading_out import state_words


def export_adapter(run: Run, folder: Path, compute: Compute, test_rows: Sequence[Row] = ()) -> Path:
    record, solution = run.record, run.solution
    has_adapter = bool(solution.adaptation.values.numel())
    if solution.weights or not (has_adapter or (solution.readout and not solution.readout.tuned_weight)):
        raise BbtIptError(f"A {record.method} run has no soft prompt to export. Export an ist or prompt-tuning run.")
    folders.check_free(folder)
    name = compute.placement.name(record.model.name)
    model = ModelSource(compute, record.model).model
    encoder, generates = model.encoder, has_adapter and model.info.family != "masked"
    test_rows = (test_rows or plain_route.test_rows_of(run)) if generates else ()
    scores = plain_route.both_scores(run, compute, model, test_rows) if test_rows else None
    with folders.filling(folder) as scratch:
        with quietly():
            encoder.tokenizer.save_pretrained(scratch)
        if has_adapter:
            config, weights = peft_adapter(solution.adaptation, encoder, record.framing)
            files.write_arrays(scratch / "adapter_model.safetensors", weights)
            files.write_json(scratch / "adapter_config.json", config | {"base_model_name_or_path": name})
        files.write_text(scratch / "README.md", _card(run, name, encoder, scores))
        # The run travels along, so that `predict` reads the adapter too; the path of the user's data does not.
        shared = run.document | {"rows": run.document["rows"] | {"source": None}}
        replace(run, document=shared, test_predictions=[], trained_on=[]).write(scratch)
    return folder


def _python(value: object) -> str:
    """A literal that can't end the Markdown fence around it."""
    return pprint.pformat(value, width=110, compact=True, sort_dicts=False).replace("`", r"\x60")


def _card(run: Run, name: str, encoder: TextEncoder, scores: plain_route.BothScores | None) -> str:
    record, framing = run.record, run.record.framing
    pieces = encoder.pieces(framing.template)
    before = {field: text for text, field in pieces}
    head, tail = encoder.ends(framing.chat_frame)
    layout = {
        "head": list(head),
        "tail": list(tail),
        "pieces": [(text.removesuffix(" "), field, " " * text.endswith(" ")) for text, field in pieces],
        "max_tokens": framing.max_tokens,
        "positions": encoder.limit - record.prompt_length,
    }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(files.DATA / "pages"), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {
        "python": _python,
        "markdown": markup.markdown,
        "fenced": markup.fenced,
        "json": markup.json_line,
    }
    return environment.get_template("adapter-card.md").render(
        record=record,
        framing=framing,
        tuned="lora" if isinstance(run.solution.adaptation, Adapters) else "prompt" if record.prompt_length else None,
        readout=run.solution.readout,
        sentences=record.sentence_model,
        separator=PART_SEPARATOR,
        model=name,
        family=encoder.family,
        loader=LOADERS[encoder.family],
        layout=layout,
        encoder=encoder,
        most_answer_tokens=MOST_ANSWER_TOKENS,
        one_option_a_line=before.get(templates.OPTIONS, "").endswith("\n"),
        greedy=greedy_settings(encoder, plain_route.new_tokens(framing, encoder)),
        filled=plain_route.filled_template(
            framing, encoder, templates.TEXT, framing.words or [templates.OPTIONS]
        ).replace(f"- {templates.OPTIONS}", templates.OPTIONS),
        frame=framing.chat_frame or encoder.default_chat_frame,
        scores=scores,
        state_words=state_words(framing),
    )
