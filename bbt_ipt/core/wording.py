"""Advice is written with the command line's flags. In Python it is read with keywords in their place."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_OTHER_NAMES = {"text-column": "text_columns", "task": "tasks"}
_OF_OTHER_PROGRAMS = re.compile(r"--(lora|enable-lora|max-lora-rank|max-model-len|served-model-name|max-body-mb)\b")
_VALUES = (
    "all|auto|random|none|prompt|adapter|lora|metric|generation|classification|choice|float32|bfloat16|int4|int8|"
    "peft|merged|gguf|cpu|zero-shot|prompt-tuning|grpo|cma|readout|"
    r"[\w-]+/[\w.-]*\w"
)
_FLAG_OR_QUOTE = re.compile(rf"`[^`]*`|(?<!\w)'[^']*'|(?<![\w-])--(no-)?([a-z][a-z-]*[a-z])(?: ({_VALUES})\b(?!-))?")
_SWITCHES = ("resume", "keep_weights")
_on_the_command_line: list[bool] = []


@contextmanager
def in_flags() -> Iterator[None]:
    _on_the_command_line.append(True)
    try:
        yield
    finally:
        _on_the_command_line.pop()


def as_read(message: str) -> str:
    """Whole commands in backticks, and quoted text, stay as they are."""
    return message if _on_the_command_line else _FLAG_OR_QUOTE.sub(_as_keyword, message)


def _as_keyword(found: re.Match[str]) -> str:
    is_off, flag, value = found.groups()
    if flag is None or _OF_OTHER_PROGRAMS.match(found[0]):
        return found[0]
    name = _OTHER_NAMES.get(flag, flag.replace("-", "_"))
    if is_off or name in _SWITCHES:
        return f"{name}={not is_off} {value}" if value else f"{name}={not is_off}"
    return f'{name}="{value}"' if value else f"{name}="
