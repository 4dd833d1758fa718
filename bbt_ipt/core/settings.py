"""What a setting is, and the defaults that several layers share. Light, so that `--help` can import it.

A setting is declared once, as a field. Its keyword, its flag, its help and its limits all follow from that.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, ConfigDict, Field, ValidationError

from bbt_ipt.core import templates
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.validation import Validated, expectation

DEFAULT_MODEL = "google/flan-t5-small"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""The default for chat data and for rewards."""
BAKING_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
"""The smallest that follows a system prompt."""
SAMPLE_PROMPT = Path(__file__).parents[1] / "data" / "examples" / "bike-shop.txt"
DEFAULT_SUBSPACE = "flan-t5-small"
DEFAULT_PROMPT_LENGTH = 10
SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RANDOM_DIM = 500
ADAPTER_DIM = 100
NO_SENTENCE_MODEL = "none"
GRADIENT_BATCH_ROWS = 16
GRADIENT_STEPS = 60
MOST_LEARNED_DIM = 100
DTYPES = ("auto", "float32", "bfloat16", "float16")
QUANTIZATIONS = ("int8", "int4")
DEVICE_MAPS = ("auto", "balanced", "sequential")
TUNED_KINDS = ("adapter", "prompt", "lora")


class Loading(NamedTuple):
    """How a model that is given by name is loaded, here or on a worker."""

    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    revision: str | None = None
    device_map: str | None = None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise BbtIptError(f"{flag(name)} {value} is not offered. Choose from {', '.join(choices)}.")


def text(default: str | None, help: str, metavar: str = "NAME", expected: str = "a text", **limits: Any) -> Any:
    return Field(default, title=help, description=expected, json_schema_extra={"metavar": metavar}, **limits)


def number(default: float | None, help: str, least: float, most: float) -> Any:
    expected = f"{'a whole number' if isinstance(least, int) else 'a number'} from {least:,} to {most:,}"
    return Field(default, title=help, description=expected, ge=least, le=most)


def choice(default: str | None, help: str, choices: Collection[str]) -> Any:
    pattern = f"^({'|'.join(choices)})$"
    expected = f"one of {', '.join(choices)}"
    return Field(default, title=help, description=expected, pattern=pattern, json_schema_extra={"choices": [*choices]})


def switch(help: str) -> Any:
    return Field(None, title=help, description="true or false", strict=False)


def _parsed(template: str) -> str:
    templates.parse(template)
    return template


Template = Annotated[str, AfterValidator(_parsed)]
TEMPLATE_HELP = r"Wording around {text}; may hold {options}, {mask} and \n."


class Settings(Validated):
    """None stands for a default that depends on the task, the model or the subspace."""

    model_config = ConfigDict(extra="forbid")

    seed: int = number(0, "Picks the shots, and drives all that is random.", 0, 2**32 - 1)

    @classmethod
    def given(cls, **values: object) -> Self:
        """From a user's flags or keywords."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            name, expected = expectation(cls, error)
            raise BbtIptError(f"{flag(name)} is {values[name]!r}. Give {expected or 'another value'}.") from error

    def changed(self, **values: object) -> Self:
        return self.given(**self.model_dump(exclude_unset=True) | values)


def default_encoder() -> str:
    return os.environ.get("BBT_IPT_SENTENCE_MODEL") or SENTENCE_MODEL
