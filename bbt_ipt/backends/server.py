"""An inference-only service for one frozen model: scores, states and generated text, never weights or gradients."""

import asyncio
import ipaddress
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import ValidationError
from safetensors import SafetensorError
from starlette.requests import ClientDisconnect

from bbt_ipt.backends import wire
from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.protocol import Backend
from bbt_ipt.backends.wire import Limits, Question
from bbt_ipt.core.adaptation import Adaptation, Basis, from_arrays
from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Inputs
from bbt_ipt.core.validation import first_problem

_BODY = {
    "requestBody": {
        "required": True,
        "description": (
            'A safetensors file with the float32 tensor "prompts" [K, L, hidden]; or, for adapters, "cores" '
            '[K, places, writes, reads] with "down/NAME" and "up/NAME" for each place. Its metadata holds, under '
            '"request", JSON such as {"kind": "classification", "template": "{text}", "examples": '
            '[{"text": "Fine.", "answers": ["good", "bad"]}]}; optionally max_tokens, max_new_tokens, fingerprint.'
        ),
        "content": {wire.MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}},
    }
}
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "Not a safetensors body"},
    409: {"description": "The fingerprint is another model's"},
    413: {"description": "Over a limit"},
    422: {"description": "A wrong shape, a number that is not finite, or an unusable request"},
    429: {"description": "The queue is full"},
}


def _timed(question: Question, work: Callable[[Inputs], Arrays]) -> Response:
    counts = {len(example.answers) for example in question.examples}
    if counts != {1} if question.kind == "generation" else min(counts) < 2:
        raise BbtIptError("To be scored, a row needs two or more answers; or exactly one for generation.")
    began = time.perf_counter()
    arrays = work(question.inputs())
    timing = {wire.MODEL_SECONDS: f"{time.perf_counter() - began:.4f}"}
    return Response(wire.pack(arrays), media_type=wire.MEDIA_TYPE, headers=timing)


def _candidates(arrays: Arrays, hidden_size: int) -> Adaptation:
    name = "cores" if "cores" in arrays else "prompts"
    values = arrays[name]
    if name == "cores":
        if any(array.dtype != np.float32 for array in arrays.values()) or not Basis.fits(arrays, values.shape[1:]):
            raise BbtIptError("cores must be float32 [K, places, writes, reads], with a down and an up for each place.")
    elif values.dtype != np.float32 or values.ndim != 3 or values.shape[2] != hidden_size:
        raise BbtIptError(f"prompts is {values.dtype} {list(values.shape)}, not float32 [K, L, {hidden_size}].")
    if not len(values):
        raise BbtIptError(f"{name} holds no candidate.")
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise BbtIptError(f"{name} holds NaN or infinity.")
    return from_arrays(arrays)


class _Service:
    """Checks requests, and lets them at the model one at a time."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self._backend, self._limits = backend, limits
        self._model_thread = ThreadPoolExecutor(1)
        self._waiting = 0

    async def answer(self, request: Request, work: Callable[[Adaptation, Question], Any]) -> Any:
        if self._waiting >= self._limits.queue:
            raise HTTPException(429, f"The queue of {self._limits.queue} is full. Try again.", {"Retry-After": "1"})
        self._waiting += 1
        try:
            prompts, question = self._parse(await self._read(request))
            return await asyncio.wrap_future(self._model_thread.submit(work, prompts, question))
        except BbtIptError as error:
            raise HTTPException(422, str(error)) from error
        except (ClientDisconnect, TimeoutError) as error:
            raise HTTPException(408, "The body did not arrive in time.") from error
        finally:
            self._waiting -= 1

    def score(self, prompts: Adaptation, question: Question) -> Response:
        return _timed(question, lambda inputs: {"scores": self._backend.score(prompts, inputs)})

    def states(self, prompts: Adaptation, question: Question) -> Response:
        if len(prompts) != 1:
            raise BbtIptError("States are given for one candidate at a time.")
        return _timed(question, lambda inputs: self._backend.states(prompts, inputs)._asdict())

    def survey(self, prompts: Adaptation, question: Question) -> Response:
        return _timed(question, lambda inputs: self._backend.survey(inputs, question.layers))

    def generate(self, prompts: Adaptation, question: Question) -> list[str]:
        if len(prompts) != 1 or question.kind != "generation":
            raise BbtIptError('Generation takes one prompt, shaped [1, L, hidden], and the kind "generation".')
        return self._backend.generate(prompts, question.inputs(), question.max_new_tokens)

    async def _read(self, request: Request) -> bytes:
        self._within("body_bytes", int(request.headers.get("content-length", 0)))
        body = bytearray()
        async with asyncio.timeout(120):  # a stalled upload must not hold its place in the queue
            async for chunk in request.stream():
                body += chunk
                self._within("body_bytes", len(body))
        return bytes(body)

    def _within(self, limit: str, amount: int) -> None:
        if amount > (most := getattr(self._limits, limit)):
            raise HTTPException(413, f"The request has {amount:,} for {limit}, over the limit of {most:,}.")

    def _parse(self, body: bytes) -> tuple[Adaptation, Question]:
        try:
            arrays, metadata = wire.unpack(body)
            _, text = arrays["cores" if "cores" in arrays else "prompts"], metadata["request"]
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            cause = f'The body must be safetensors with "prompts" and "request" metadata ({first_line(error)}).'
            raise HTTPException(400, cause) from error
        try:
            question = Question.model_validate_json(text)
        except ValidationError as error:
            raise BbtIptError(f"request.{first_problem(error)}.") from error
        info = self._backend.info
        if question.fingerprint not in (None, info.fingerprint):
            raise HTTPException(409, f"The server now holds another model, {info.name}. Serve the right one.")
        prompts = _candidates(arrays, info.hidden_size)
        self._within("population", len(prompts))
        self._within("prompt_length", prompts.prompt_length)
        self._within("rows", len(question.examples))
        self._within("max_tokens", question.max_tokens)
        self._within("max_new_tokens", question.max_new_tokens)
        self._within("answer_characters", max(sum(map(len, example.answers)) for example in question.examples))
        return prompts, question


def make_app(backend: Backend, limits: Limits, token: str | None) -> FastAPI:
    service, bearer = _Service(backend, limits), HTTPBearer(auto_error=False)

    async def authorize(given: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)]) -> None:
        if token and not (given and secrets.compare_digest(given.credentials.encode(), token.encode())):
            cause = f"The token is missing or wrong. Set {wire.TOKEN_VARIABLE} to the server's."
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})

    app = FastAPI(title="bbt-ipt", description=__doc__ or "", version="1", redoc_url=None)
    guarded = APIRouter(prefix=wire.PREFIX, dependencies=[Depends(authorize)])

    @app.get(f"{wire.PREFIX}/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @guarded.get("/model")
    async def model() -> dict[str, Any]:
        """The model's description and the server's limits."""
        return {"model": asdict(backend.info), "limits": limits.model_dump(), "offers": wire.OFFERS}

    @guarded.post("/score", openapi_extra=_BODY, responses=_REFUSALS, response_class=Response)
    async def score(request: Request) -> Response:
        """Answers with safetensors: "scores" [K, rows, answers], each a log-probability among its row's answers."""
        return await service.answer(request, service.score)

    @guarded.post("/states", openapi_extra=_BODY, responses=_REFUSALS, response_class=Response)
    async def states(request: Request) -> Response:
        """For one candidate, "scores" [rows, answers] and the last hidden "states" [rows, hidden]."""
        return await service.answer(request, service.states)

    @guarded.post("/survey", openapi_extra=_BODY, responses=_REFUSALS, response_class=Response)
    async def survey(request: Request) -> Response:
        """The places for adapters in the top "layers", each with its mean input on these rows and its scale."""
        return await service.answer(request, service.survey)

    @guarded.post("/generate", openapi_extra=_BODY, responses=_REFUSALS)
    async def generate(request: Request) -> dict[str, list[str]]:
        """Greedy text for each row, under one prompt."""
        return {"texts": await service.answer(request, service.generate)}

    app.include_router(guarded)
    return app


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def serve(compute: Compute, host: str, port: int, limits: Limits) -> None:
    host, token = "127.0.0.1" if host == "localhost" else host, wire.read_token()
    if not token and not _is_loopback(host):
        raise BbtIptError(f"Serving on {host!r} would let anyone in. Set {wire.TOKEN_VARIABLE}, or keep 127.0.0.1.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            listener.bind((host, port))  # before the model loads, so that a taken port fails at once
        except OSError as error:
            raise BbtIptError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from error
        backend = compute.forward_only()
        app = make_app(backend, limits, token)
        listener.listen()
        shown = f"[{host}]" if ":" in host else host
        log.info("Serving %s at http://%s:%d", backend.info.name, shown, listener.getsockname()[1])
        uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off")).run([listener])
