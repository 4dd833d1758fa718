"""An inference-only service for one frozen model: scores, states and generated text, never weights or gradients."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import ValidationError
from safetensors import SafetensorError

from bbt_ipt.backends import serving, wire
from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.protocol import Backend
from bbt_ipt.backends.wire import Limits, Question
from bbt_ipt.core.adaptation import Adaptation, Basis, from_arrays
from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.records import Decoding, Inputs
from bbt_ipt.core.validation import first_problem

_BODY = {
    "requestBody": {
        "required": True,
        "description": (
            'A safetensors file with the float32 tensor "prompts" [K, L, hidden]; or, for adapters, "cores" '
            '[K, places, writes, reads] or "gates" [K, places, rank], '
            'with "down/NAME" and "up/NAME" for each place. Its metadata holds, under '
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


def _values_in(arrays: Arrays) -> str:
    return next((name for name in ("cores", "gates") if name in arrays), "prompts")


def _candidates(arrays: Arrays, hidden_size: int) -> Adaptation:
    values = arrays[name := _values_in(arrays)]
    if name != "prompts":
        places, *ranks = values.shape[1:] or (0,)
        shape = (places, *ranks * (2 if name == "gates" else 1))
        if (
            values.dtype != np.float32
            or any(x.dtype.kind != "f" for x in arrays.values())
            or not Basis.fits(arrays, shape)
        ):
            raise BbtIptError(
                "cores must be float32 [K, places, writes, reads], or gates [K, places, rank], "
                "with a down and an up for each place."
            )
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
        self._backend = backend
        self._gate = serving.Gate(limits)

    async def answer(self, request: Request, work: Callable[[Adaptation, Question], Any]) -> Any:
        async with self._gate.body(request) as body:
            return await asyncio.wrap_future(
                serving.MODEL_THREAD.submit(work, *self._parse(body, work == self.measure))
            )

    def score(self, candidates: Adaptation, question: Question) -> Response:
        return _timed(question, lambda inputs: {"scores": self._backend.log_probs(candidates, inputs)})

    def states(self, candidates: Adaptation, question: Question) -> Response:
        if len(candidates) != 1:
            raise BbtIptError("States are given for one candidate at a time.")
        return _timed(question, lambda inputs: self._backend.states(candidates, inputs)._asdict())

    def survey(self, candidates: Adaptation, question: Question) -> Response:
        return _timed(question, lambda inputs: self._backend.survey(inputs, question.layers))

    def measure(self, candidates: Adaptation, question: Question) -> Response:
        if len(candidates) != 1 or question.kind != "generation":
            raise BbtIptError('Directions are measured at one candidate, for the kind "generation".')
        return _timed(question, lambda inputs: self._backend.measure(candidates, inputs, question.measurement))

    def token_losses(self, candidates: Adaptation, question: Question) -> Response:
        if question.kind != "generation":
            raise BbtIptError('Losses by token are given for the kind "generation".')
        return _timed(question, lambda inputs: {"losses": self._backend.token_losses(candidates, inputs)})

    def generate(self, candidates: Adaptation, question: Question) -> dict[str, Any]:
        if question.kind != "generation":
            raise BbtIptError('Generating takes the kind "generation".')
        made = self._backend.generate(
            candidates,
            question.inputs(),
            Decoding(question.max_new_tokens, question.temperature, question.seed, question.top_p),
        )
        columns = zip(*(answer for answers in made for answer in answers), strict=True)
        return dict(zip(wire.ANSWER_FIELDS, columns, strict=True)) | {"rows": len(question.examples)}

    def spell(self, candidates: Adaptation, question: Question) -> dict[str, Any]:
        return self._backend.spell([example.text for example in question.examples])._asdict()

    def _parse(self, body: bytes, is_a_fit: bool) -> tuple[Adaptation, Question]:
        try:
            arrays, metadata = wire.unpack(body)
            _ = arrays[_values_in(arrays)]
            text = metadata["request"]
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            cause = f'The body must be safetensors with "prompts" and "request" metadata ({first_line(error)}).'
            raise HTTPException(400, cause) from error
        try:
            question = Question.model_validate_json(text)
        except ValidationError as error:
            raise BbtIptError(f"request.{first_problem(error)}.") from error
        info = self._backend.info
        if question.fingerprint not in (None, info.fingerprint) or question.weights not in (None, info.weights):
            raise HTTPException(409, f"The server now holds another model, {info.name}. Serve the right one.")
        candidates = replace(_candidates(arrays, info.hidden_size), approximate=question.approximate)
        self._gate.within("population", len(candidates))
        self._gate.within("prompt_length", candidates.prompt_length)
        # A fit needs all of its rows at once, and its memory does not grow with them.
        self._gate.within("rows", 0 if is_a_fit else len(question.examples))
        self._gate.within("max_tokens", question.max_tokens)
        self._gate.within("max_new_tokens", question.max_new_tokens)
        self._gate.within("answer_characters", max(sum(map(len, example.answers)) for example in question.examples))
        return candidates, question


def make_app(backend: Backend, limits: Limits, token: str | None) -> FastAPI:
    service = _Service(backend, limits)
    guarded = serving.guarded_router(token)

    @guarded.get("/model")
    async def model() -> dict[str, Any]:
        """The model's description and the server's limits."""
        return {"model": asdict(backend.info), "limits": limits.model_dump(), "protocol": wire.PROTOCOL}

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

    @guarded.post("/measure", openapi_extra=_BODY, responses=_REFUSALS, response_class=Response)
    async def measure(request: Request) -> Response:
        """Low-rank directions for a LoRA, measured from these rows by forward passes."""
        return await service.answer(request, service.measure)

    @guarded.post("/token-losses", openapi_extra=_BODY, responses=_REFUSALS, response_class=Response)
    async def token_losses(request: Request) -> Response:
        """Answers with safetensors: "losses" [K, tokens], the cross-entropy at each token of the rows' answers."""
        return await service.answer(request, service.token_losses)

    @guarded.post("/generate", openapi_extra=_BODY, responses=_REFUSALS)
    async def generate(request: Request) -> dict[str, Any]:
        """Greedy "texts", those of the first candidate first, and whether each was "cut" at the limit."""
        return await service.answer(request, service.generate)

    @guarded.post("/spell", openapi_extra=_BODY, responses=_REFUSALS)
    async def spell(request: Request) -> dict[str, Any]:
        """For each row's text, its number of "tokens", and whether the tokenizer finds it "readable"."""
        return await service.answer(request, service.spell)

    return serving.app_with(guarded, __doc__)


def serve(compute: Compute, host: str, port: int, limits: Limits) -> None:
    def load(token: str | None) -> tuple[str, FastAPI]:
        backend = compute.forward_only()
        return backend.info.name, make_app(backend, limits, token)

    serving.listen(host, port, load)
