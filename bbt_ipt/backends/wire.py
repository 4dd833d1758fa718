"""What travels between client and server: one safetensors body, with the rest as JSON in its header."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from safetensors import numpy

from bbt_ipt.backends.protocol import Reading
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.limits import MOST_NEW_TOKENS, MOST_OPTIONS, MOST_TEXT_TOKENS, MOST_TURNS
from bbt_ipt.core.measuring import FromErrors, Measurement
from bbt_ipt.core.records import Example, Generated, Inputs, Kind

PREFIX = "/v1"
TOKEN_VARIABLE = "BBT_IPT_TOKEN"
MODEL_SECONDS = "X-Model-Seconds"
PROTOCOL = 3
"""A client works only with a server that has the same."""
ANSWER_FIELDS = ("texts", "cut", "tokens", "as_written", "shortened")
"""Those of `Generated`, each as a list."""
MEDIA_TYPE = "application/octet-stream"


class Limits(BaseModel):
    """For one request, except `queue`. Past them the server answers 413, or 429 for the queue."""

    body_bytes: int = Field(32_000_000, ge=1024)
    population: int = Field(64, ge=1)
    rows: int = Field(512, ge=1)
    queue: int = Field(16, ge=1)
    prompt_length: int = 1000
    max_tokens: int = MOST_TEXT_TOKENS
    max_new_tokens: int = MOST_NEW_TOKENS
    answer_characters: int = 16_000
    """Of all of one row's answers together."""


class WireExample(BaseModel):
    text: str = Field(max_length=1_000_000)
    answers: list[str] = Field([], max_length=MOST_OPTIONS)
    earlier: list[tuple[Literal["system", "user", "assistant"], str]] = Field([], max_length=MOST_TURNS)
    thought: str = Field("", max_length=1_000_000)
    begun: str = Field("", max_length=1_000_000)
    is_unfinished: bool = False
    teacher_prompt: str = Field("", max_length=1_000_000)

    def example(self) -> Example:
        return Example(
            self.text,
            tuple(self.answers),
            tuple(self.earlier),
            self.thought,
            self.begun,
            self.is_unfinished,
            self.teacher_prompt,
        )


class Question(BaseModel):
    """The JSON under the key "request" of the body's metadata."""

    model_config = ConfigDict(extra="ignore")

    kind: Kind
    template: str = Field("{text}", max_length=10_000)
    max_tokens: int = Field(256, ge=8)
    examples: list[WireExample] = Field(min_length=1)
    max_new_tokens: int = Field(32, ge=1)
    chat_frame: tuple[Annotated[str, Field(max_length=10_000)], Annotated[str, Field(max_length=10_000)]] | None = None
    multiline: bool = False
    temperature: float = Field(0.0, ge=0, le=100)
    seed: int = Field(0, ge=0, lt=2**63)
    top_p: float = Field(1.0, ge=0, le=1)
    measurement: Measurement = Field(FromErrors(), discriminator="kind")
    layers: int | None = Field(None, ge=1)
    approximate: bool = False
    """The scores only steer a search, and may be in the model's `search_dtype`."""
    weights: str | None = None
    fingerprint: str | None = None
    """If given, the server refuses to answer for any other model."""

    def inputs(self) -> Inputs:
        examples = tuple(row.example() for row in self.examples)
        return Inputs(self.kind, self.template, self.max_tokens, examples, self.chat_frame, self.multiline)


def read_token(variable: str = TOKEN_VARIABLE) -> str | None:
    token = os.environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise BbtIptError(f"{variable} must be printable ASCII. Make one with `openssl rand -hex 32`.")
    return token or None


def pack(arrays: Mapping[str, np.ndarray], request: dict[str, Any] | None = None) -> bytes:
    metadata = {"request": json.dumps(request, ensure_ascii=False)} if request else None
    packed = {
        name: np.ascontiguousarray(x, x.dtype if x.dtype == np.float16 else np.float32) for name, x in arrays.items()
    }
    return numpy.save(packed, metadata)


def unpack(body: bytes) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors and the metadata, which the library gives out only for files."""
    arrays = numpy.load(body)
    header = json.loads(body[8 : 8 + int.from_bytes(body[:8], "little")])
    return arrays, header.get("__metadata__") or {}


def join_rows(parts: list[np.ndarray]) -> np.ndarray:
    """Scores [K, n, c] of consecutive rows as one array, with -inf where a part has fewer candidates."""
    width = max(part.shape[2] for part in parts)
    widened = (np.pad(p, ((0, 0), (0, 0), (0, width - p.shape[2])), constant_values=-np.inf) for p in parts)
    return np.concatenate(list(widened), axis=1)


def join_readings(parts: list[Reading]) -> Reading:
    return Reading(join_rows([part.scores[None] for part in parts])[0], np.concatenate([part.states for part in parts]))


def join_answers(parts: list[list[list[Generated]]]) -> list[list[Generated]]:
    """Answers [K][n] to consecutive rows, as one [K][N]."""
    return [[answer for part in of_candidate for answer in part] for of_candidate in zip(*parts, strict=True)]
