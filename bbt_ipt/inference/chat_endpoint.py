"""A run behind OpenAI's protocol: /v1/models and /v1/chat/completions."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from bbt_ipt.backends import serving, wire
from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.markup import json_line
from bbt_ipt.core.validation import first_problem
from bbt_ipt.inference.answering import Answerer
from bbt_ipt.inference.openai_protocol import ChatRequest, Completion, error_body
from bbt_ipt.inference.replying import End, Piece, Replier, Reply, TooLong

_OUR_OWN_ROUTES = tuple(f"{wire.PREFIX}/{name}" for name in ("predict", "run", "health"))
_CLIENT_LEFT = 499
_Pieces = asyncio.Queue[tuple[int, Piece]]


class _Chats:
    def __init__(self, answerer: Answerer, gate: serving.Gate) -> None:
        self.answerer = answerer
        self.gate = gate
        self._replier: Replier | None = None
        self._worker: asyncio.Task[None] | None = None

    @contextmanager
    def replying(self, asked: ChatRequest) -> Iterator[_Pieces]:
        """Whatever is unfinished when the block ends is abandoned."""
        self._replier = self._replier or Replier(self.answerer)
        row = asked.row()
        decodings = asked.decodings(self.answerer.framing.max_new_tokens)
        self.gate.within("max_new_tokens", decodings[0].max_new_tokens)
        pieces: _Pieces = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(choice: int, piece: Piece) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, (choice, piece))

        replies = [
            Reply(row, decoding, asked.stops, partial(deliver, choice)) for choice, decoding in enumerate(decodings)
        ]
        for reply in replies:
            self._replier.ask(reply)
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._work(self._replier))
        try:
            yield pieces
        finally:
            for reply in replies:
                reply.abandon()

    @staticmethod
    async def _work(replier: Replier) -> None:
        """A step at a time, so that requests to the other routes get their turn at the model."""
        while not replier.is_idle:
            await asyncio.get_running_loop().run_in_executor(serving.MODEL_THREAD, replier.advance)


class _Exchange(Response):
    """It does the request's work while it is sent, so the place in the queue is held until the last token."""

    def __init__(self, chats: _Chats, request: Request) -> None:
        super().__init__()
        self._chats = chats
        self._request = request
        self._completion = Completion(chats.answerer.record.task)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._chats.gate.body(self._request) as body:
            serving.check_parts(body)
            asked = _parsed(body)
            with self._chats.replying(asked) as pieces:
                answering = asyncio.ensure_future(self._response(asked, pieces))
                leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
                await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
                leaving.cancel()
                response = answering.result() if answering.done() else Response(status_code=_CLIENT_LEFT)
                answering.cancel()
                await response(scope, receive, send)

    async def _response(self, asked: ChatRequest, pieces: _Pieces) -> Response:
        """A stream begins only with the first piece, so that a refusal can still have its own status."""
        first = await pieces.get()
        if isinstance(first[1], Exception):
            return _failure(first[1])
        every = _until_all_end(first, pieces, asked.n or 1)
        if asked.stream:
            return StreamingResponse(self._events(asked, every), media_type="text/event-stream")
        texts = [""] * (asked.n or 1)
        ends = {}
        async for choice, piece in every:
            if isinstance(piece, Exception):
                return _failure(piece)
            if isinstance(piece, End):
                ends[choice] = piece
            else:
                texts[choice] += piece
        return _json(200, self._completion.whole(texts, [ends[choice] for choice in sorted(ends)]))

    async def _events(self, asked: ChatRequest, every: AsyncIterator[tuple[int, Piece]]) -> AsyncIterator[str]:
        completion = self._completion
        ends = []
        for choice in range(asked.n or 1):
            yield _event(completion.chunk(choice, {"role": "assistant", "content": ""}))
        async for choice, piece in every:
            if isinstance(piece, Exception):
                yield _event(error_body(500, first_line(piece)))
                return
            if isinstance(piece, End):
                ends.append(piece)
                yield _event(completion.chunk(choice, {}, piece.reason))
            else:
                yield _event(completion.chunk(choice, {"content": piece}))
        if asked.stream_options and asked.stream_options.include_usage:
            yield _event(completion.usage_chunk(ends))
        yield "data: [DONE]\n\n"


async def _until_all_end(first: tuple[int, Piece], pieces: _Pieces, choices: int) -> AsyncIterator[tuple[int, Piece]]:
    latest = first
    while True:
        yield latest
        choices -= not isinstance(latest[1], str)
        if not choices:
            return
        latest = await pieces.get()


def _parsed(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        raise HTTPException(400, f"{first_problem(error)}.") from error


def _event(content: dict[str, Any]) -> str:
    return f"data: {json_line(content)}\n\n"


def _json(status: int, content: dict[str, Any], headers: Any = None) -> Response:
    return Response(json_line(content), status, headers, "application/json")


def _failure(error: Exception) -> Response:
    if isinstance(error, BbtIptError):
        return _json(
            400, error_body(400, str(error), "context_length_exceeded" if isinstance(error, TooLong) else None)
        )
    return _json(500, error_body(500, first_line(error)))


def add_routes(router: APIRouter, answerer: Answerer, gate: serving.Gate) -> None:
    chats = _Chats(answerer, gate)
    card = {"id": answerer.record.task, "object": "model", "created": int(time.time()), "owned_by": "bbt-ipt"}
    body = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        """The run, as the one model that is served."""
        return {"object": "list", "data": [card]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != card["id"]:
            raise HTTPException(404, f"The only model here is {card['id']!r}.")
        return card

    @router.post("/chat/completions", openapi_extra={"requestBody": body})
    async def chat_completions(request: Request) -> Response:
        """As OpenAI's, for a run that writes text."""
        return _Exchange(chats, request)


def shape_errors(app: FastAPI) -> None:
    """OpenAI's clients read errors in its shape, and take 400 for any request that is wrong."""

    @app.exception_handler(HTTPException)
    async def as_openai_does(request: Request, error: HTTPException) -> Response:
        if request.url.path in _OUR_OWN_ROUTES:
            return await http_exception_handler(request, error)
        status = 400 if error.status_code == 422 else error.status_code
        message = error.detail
        if status == 404 and message == "Not Found":
            message = "This server has /v1/chat/completions, /v1/models and /v1/predict."
        return _json(status, error_body(status, message), error.headers)
