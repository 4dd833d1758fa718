"""The cards that show how to use an export without us."""

import pprint
import shlex
from functools import partial
from typing import Any

import jinja2

from bbt_ipt.backends.gguf_tags import base_file
from bbt_ipt.backends.vllm import most_rank
from bbt_ipt.core import files, markup, templates
from bbt_ipt.core.records import PART_SEPARATOR
from bbt_ipt.inference.exporting import plain_route
from bbt_ipt.inference.exporting.export import Export
from bbt_ipt.inference.exporting.ollama import modelfile
from bbt_ipt.measures.metrics import RECOVERED
from bbt_ipt.models.encoding import MOST_LABEL_TOKENS
from bbt_ipt.models.generation import greedy_settings
from bbt_ipt.models.loading import LOADERS, VISION_LOADER
from bbt_ipt.models.precision import QUANTIZING
from bbt_ipt.models.sentences import SPARE_TOKENS
from bbt_ipt.store.verdict import caveat_lines, verdict_lines
from bbt_ipt.tuning.readout import state_words


def _python(value: object) -> str:
    """A literal that can't end the Markdown fence around it."""
    return pprint.pformat(value, width=110, compact=True, sort_dicts=False).replace("`", r"\x60")


def _render(page: str, export: Export, **more: Any) -> str:
    record = export.run.record
    framing = export.run.record.framing
    encoder = export.model.encoder
    info = export.info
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
    has_vision = hasattr(export.as_users_load_it.model.config, "vision_config")
    shared = export.shared_run().record
    before = {field: text for text, field in encoder.pieces(framing.template)}
    return environment.get_template(page).render(
        record=record,
        framing=framing,
        model=info.name,
        revision=info.revision,
        loading=_loading(export),
        family=info.family,
        loader=VISION_LOADER if has_vision else LOADERS[info.family],
        verdict=verdict_lines(shared) + caveat_lines(shared),
        is_baked=record.metric == RECOVERED,
        request_options=_request_options(export),
        modelfile=partial(modelfile, framing, encoder),
        encoder=encoder,
        greedy=greedy_settings(encoder, plain_route.new_tokens(framing, encoder), framing.multiline),
        filled=filled.replace(f"- {templates.OPTIONS}", templates.OPTIONS),
        frame=plain_route.frame_of(framing, encoder),
        one_option_a_line=before.get(templates.OPTIONS, "").endswith("\n"),
        base_file=base_file(info.name),
        most_rank=most_rank(max((len(down) for down, _ in export.factors.values()), default=0)),
        **more,
    )


def _request_options(export: Export) -> dict[str, Any]:
    """What a server must be told, to frame and to end an answer as the run did."""
    encoder = export.model.encoder
    framing = export.run.record.framing
    chat = encoder.chat_template_of(framing.chat_frame)
    if chat and encoder.thinking_frame:
        return {"chat_template_kwargs": chat.options}
    return {} if encoder.chat or framing.multiline else {"stop": ["\n"]}


def _loading(export: Export) -> str:
    """The keywords that load the model as the run had it."""
    info = export.info
    words = [f'dtype="{export.info.dtype if export.info.quantized else "float32"}"']
    if info.quantized in QUANTIZING:
        keywords = QUANTIZING[info.quantized] | (
            {"bnb_4bit_compute_dtype": info.dtype} if info.quantized == "int4" else {}
        )
        words.append(f"quantization_config=transformers.BitsAndBytesConfig(**{_python(keywords)})")
    return ", ".join([*words, *([f"revision={_python(info.revision)}"] if info.revision else [])])


def of_weights(export: Export, form: str, path: str) -> str:
    return _render("weights-card.md", export, form=form, path=path, scores=None)


def of_adapter(export: Export) -> str:
    run = export.run
    encoder = export.model.encoder
    record = run.record
    framing = run.record.framing
    tuned = "lora" if export.factors else "prompt" if record.prompt_length else None
    is_another_classifier = tuned and export.info.family != "masked" and framing.kind != "generation"
    rows = (export.test_rows or plain_route.test_rows_of(run)) if is_another_classifier else ()
    head, tail = encoder.around(framing)
    pieces = encoder.pieces(encoder.gap(framing.chat_frame, bool(framing.system)) + framing.template)
    layout = {
        "head": list(head),
        "tail": list(tail),
        "pieces": [(text.removesuffix(" "), field, " " if text.endswith(" ") else "") for text, field in pieces],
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
