"""The cards that show how to use an export without us."""

import pprint
import shlex
from typing import Any

import jinja2

from bbt_ipt.backends.gguf_tags import base_file
from bbt_ipt.backends.vllm import most_rank
from bbt_ipt.core import files, markup, templates
from bbt_ipt.core.records import PART_SEPARATOR
from bbt_ipt.inference.exporting import plain_route
from bbt_ipt.inference.exporting.export import Export
from bbt_ipt.models.encoding import MOST_LABEL_TOKENS
from bbt_ipt.models.generation import greedy_settings
from bbt_ipt.models.loading import LOADERS
from bbt_ipt.models.precision import QUANTIZING
from bbt_ipt.models.sentences import SPARE_TOKENS
from bbt_ipt.tuning.readout import state_words


def _python(value: object) -> str:
    """A literal that can't end the Markdown fence around it."""
    return pprint.pformat(value, width=110, compact=True, sort_dicts=False).replace("`", r"\x60")


def _render(page: str, export: Export, **more: Any) -> str:
    record, framing, encoder, info = export.run.record, export.run.record.framing, export.model.encoder, export.info
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(files.DATA / "pages"), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {
        "python": _python,
        "markdown": markup.markdown,
        "fenced": markup.fenced,
        "json": markup.json_line,
        "shell": shlex.quote,
    }
    filled = plain_route.filled_template(framing, encoder, templates.TEXT, framing.words or [templates.OPTIONS])
    before = {field: text for text, field in encoder.pieces(framing.template)}
    return environment.get_template(page).render(
        record=record,
        framing=framing,
        model=info.name,
        revision=info.revision,
        loading=_loading(export),
        family=info.family,
        loader=LOADERS[info.family],
        encoder=encoder,
        greedy=greedy_settings(encoder, plain_route.new_tokens(framing, encoder), framing.multiline),
        filled=filled.replace(f"- {templates.OPTIONS}", templates.OPTIONS),
        frame=plain_route.frame_of(framing, encoder),
        one_option_a_line=before.get(templates.OPTIONS, "").endswith("\n"),
        base_file=base_file(info.name),
        most_rank=most_rank(max((len(down) for down, _ in export.factors.values()), default=0)),
        **more,
    )


def _loading(export: Export) -> str:
    """The keywords that load the model as the run had it."""
    info, words = export.info, [f'dtype="{export.info.dtype if export.info.quantized else "float32"}"']
    if info.quantized in QUANTIZING:
        keywords = QUANTIZING[info.quantized] | (
            {"bnb_4bit_compute_dtype": info.dtype} if info.quantized == "int4" else {}
        )
        words.append(f"quantization_config=transformers.BitsAndBytesConfig(**{_python(keywords)})")
    return ", ".join([*words, *([f"revision={_python(info.revision)}"] if info.revision else [])])


def of_weights(export: Export, form: str, path: str) -> str:
    return _render("weights-card.md", export, form=form, path=path, scores=None)


def of_adapter(export: Export) -> str:
    run, encoder = export.run, export.model.encoder
    record, framing = run.record, run.record.framing
    tuned = "lora" if export.factors else "prompt" if record.prompt_length else None
    is_another_classifier = tuned and export.info.family != "masked" and framing.kind != "generation"
    rows = (export.test_rows or plain_route.test_rows_of(run)) if is_another_classifier else ()
    head, tail = encoder.around(framing)
    pieces = encoder.pieces(encoder.gap(framing.chat_frame, bool(framing.system)) + framing.template)
    layout = {
        "head": list(head),
        "tail": list(tail),
        "pieces": [(text.removesuffix(" "), field, " " * text.endswith(" ")) for text, field in pieces],
        "max_tokens": framing.max_tokens,
        "positions": encoder.limit - record.prompt_length,
    }
    return _render(
        "adapter-card.md",
        export,
        form="peft",
        path=".",
        tuned=tuned,
        activated=export.is_activated,
        readout=run.solution.readout,
        sentences=record.sentence_model,
        separator=PART_SEPARATOR,
        layout=layout,
        spare_tokens=SPARE_TOKENS,
        most_listed_options=templates.MOST_LISTED_OPTIONS,
        most_answer_tokens=MOST_LABEL_TOKENS,
        scores=plain_route.both_scores(run, export.compute, export.with_own_weights, rows) if rows else None,
        state_words=state_words(framing),
    )
