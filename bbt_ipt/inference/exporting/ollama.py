"""Ollama's Modelfile. Ollama reads no Jinja, so the run's wording is spelled out as a template of Go's."""

from bbt_ipt.core import templates
from bbt_ipt.core.errors import UnusableTask
from bbt_ipt.core.records import Framing, Turn
from bbt_ipt.inference.exporting import plain_route
from bbt_ipt.models.encoding import TextEncoder

_SYSTEM = "qzqs"
_FIRST = "qzqf"
_ANSWER = "qzqa"
_SECOND = "qzqn"


def modelfile(framing: Framing, encoder: TextEncoder, base: str, adapter: str | None) -> str:
    lines = [f"FROM {base}", *([f"ADAPTER {adapter}"] if adapter else [])]
    lines.append(f'TEMPLATE """{_template(framing, encoder)}"""')
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    ends = (encoder.tokenizer.decode([token]) for token in encoder.stops(framing.multiline))
    return "\n".join([*lines, *(f'PARAMETER stop "{end}"' for end in ends if end.strip())])


def _literal(text: str) -> str:
    return text.replace("{{", '{{ "{{" }}').replace('"""', '{{ "\\x22\\x22\\x22" }}')


def _template(framing: Framing, encoder: TextEncoder) -> str:
    filled = plain_route.filled_template(framing, encoder, templates.TEXT, framing.words or [templates.OPTIONS])
    before, _, after = map(_literal, filled.rpartition(templates.TEXT))
    opening, closing = plain_route.frame_of(framing, encoder)
    # Ollama puts the first token there itself, if the tokenizer does.
    first_token = encoder.tokenizer.decode(encoder.tokenizer("")["input_ids"][:1])
    opening = _literal(opening.removeprefix(first_token))
    parts = _between_turns(framing, encoder)
    if parts is None:
        return f"{opening}{before}{{{{ .Prompt }}}}{after}{_literal(closing)}"
    before_system, after_system, after_question, after_answer = (
        _literal(part.removeprefix(first_token)) for part in parts
    )
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        "{{ range $place, $turn := .Messages }}{{ $is_last := eq (len (slice $.Messages $place)) 1 }}"
        f'{{{{ if eq .Role "user" }}}}{before}{{{{ .Content }}}}{after}'
        f"{{{{ if $is_last }}}}{_literal(closing)}{{{{ else }}}}{after_question}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{{{{ if not $is_last }}}}{after_answer}{{{{ end }}}}'
        "{{ end }}{{ end }}"
    )


def _between_turns(framing: Framing, encoder: TextEncoder) -> list[str] | None:
    """The chat template's own text around a system prompt and two questions. None if it has no such plain form."""
    chat = encoder.chat_template_of(framing.chat_frame)
    turns: list[Turn] = [("system", _SYSTEM), ("user", _FIRST), ("assistant", _ANSWER), ("user", _SECOND)]
    try:
        rest = chat.written(turns) if chat else ""
    except UnusableTask:
        return None
    parts = []
    for _, marker in turns:
        part, found, rest = rest.partition(marker)
        if not found:
            return None
        parts.append(part)
    return parts
