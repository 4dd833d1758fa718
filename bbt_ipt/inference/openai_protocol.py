"""What a request to OpenAI's chat completions holds, and what its replies and errors look like."""

import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Decoding
from bbt_ipt.inference.replying import End
from bbt_ipt.tasks.chat import of_prompt, read_messages
from bbt_ipt.tasks.task import Row

_MOST_CHOICES = 8
_ONLY_IF_IDLE: dict[str, tuple] = {
    "tools": ([],),
    "functions": ([],),
    "logprobs": (False,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
}
"""Fields that are not offered, with the values at which they ask for nothing. Ignoring them would mislead."""
_Stop = Annotated[str, Field(max_length=200)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Any `model` is taken. Without a `temperature` the answer is greedy, as `predict`'s is."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = None
    n: int | None = Field(default=None, ge=1, le=_MOST_CHOICES)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)

    def row(self) -> Row:
        for name, idle in _ONLY_IF_IDLE.items():
            if (self.model_extra or {}).get(name) not in (None, *idle):
                raise BbtIptError(f"This server does not offer {name}. Leave it out.")
        asked = of_prompt(read_messages(self.messages, "The request"), goes_on=True)
        if not asked.text:
            raise BbtIptError('The request has no text of the user\'s. End messages with one whose role is "user".')
        return Row(asked.text, earlier=asked.earlier, begun=asked.begun)

    def decodings(self, usual_tokens: int) -> list[Decoding]:
        """One for each choice."""
        seed = secrets.randbits(32) if self.seed is None else self.seed % 2**62
        tokens = self.max_completion_tokens or self.max_tokens or usual_tokens
        top_p = 1.0 if self.top_p is None else self.top_p
        return [Decoding(tokens, self.temperature or 0.0, seed + choice, top_p) for choice in range(self.n or 1)]

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class Completion:
    """The bodies of one request's replies."""

    def __init__(self, model: str) -> None:
        self._about = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, texts: Sequence[str], ends: Sequence[End]) -> dict[str, Any]:
        choices = [
            {
                "index": n,
                "message": {"role": "assistant", "content": text},
                "finish_reason": end.reason,
                "logprobs": None,
            }
            for n, (text, end) in enumerate(zip(texts, ends, strict=True))
        ]
        return self._about | {"object": "chat.completion", "choices": choices, "usage": _usage(ends)}

    def chunk(self, choice: int, delta: dict[str, str], reason: str | None = None) -> dict[str, Any]:
        choices = [{"index": choice, "delta": delta, "finish_reason": reason}]
        return self._about | {"object": "chat.completion.chunk", "choices": choices}

    def usage_chunk(self, ends: Sequence[End]) -> dict[str, Any]:
        return self._about | {"object": "chat.completion.chunk", "choices": [], "usage": _usage(ends)}


def _usage(ends: Sequence[End]) -> dict[str, int]:
    asked = ends[0].prompt_tokens
    written = sum(end.tokens for end in ends)
    return {"prompt_tokens": asked, "completion_tokens": written, "total_tokens": asked + written}


def error_body(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    code = code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
