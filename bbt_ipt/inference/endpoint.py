"""One run behind HTTP: texts in, predictions out. Requests that wait together go through the model together."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bbt_ipt.backends import serving
from bbt_ipt.backends.wire import Limits
from bbt_ipt.core import markup
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.validation import first_problem
from bbt_ipt.inference import chat_endpoint
from bbt_ipt.inference.answering import Answer, Answerer
from bbt_ipt.tasks.task import Row
from bbt_ipt.tasks.unlabelled import rows_of_objects

_GATHERING_SECONDS = 0.004
_GATHERING_SHARE = 0.15


class Texts(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    texts: list[str | list[str] | list[dict[str, Any]] | dict[str, Any] | None]
    """Each is a text, a run's several texts in order, a conversation, or a row by column."""
    top_k: int | None = Field(None, ge=1)
    abstain: float | None = Field(None, ge=0, lt=1)


class _Waiting(NamedTuple):
    rows: list[Row]
    answers: asyncio.Future[list[Answer]]


class _Batcher:
    def __init__(self, answer: Callable[[list[Row]], list[Answer]]) -> None:
        self._answer = answer
        self._waiting: list[_Waiting] = []
        self._turn = asyncio.Lock()
        self._clients = 1
        self._patience = 0.0

    async def answer(self, rows: list[Row]) -> list[Answer]:
        own = _Waiting(rows, asyncio.get_running_loop().create_future())
        self._waiting.append(own)
        async with self._turn:
            if not own.answers.done():
                await asyncio.shield(self._run_waiting())
        return await own.answers

    async def _run_waiting(self) -> None:
        loop = asyncio.get_running_loop()
        # Those who were just answered are likely to ask again at once, and one large batch beats two small ones.
        deadline = loop.time() + self._patience
        while len(self._waiting) < self._clients and loop.time() < deadline:
            await asyncio.sleep(0.001)
        batch = self._waiting
        self._waiting = []
        began = loop.time()
        try:
            rows = [row for waiting in batch for row in waiting.rows]
            answers = iter(await loop.run_in_executor(serving.MODEL_THREAD, self._answer, rows))
            for own in batch:
                own.answers.set_result([next(answers) for _ in own.rows])
        except Exception:  # one request's row must not cost the others their answers
            for own in batch:
                try:
                    own.answers.set_result(await loop.run_in_executor(serving.MODEL_THREAD, self._answer, own.rows))
                except Exception as error:
                    own.answers.set_exception(error)
        self._clients = len(batch) + len(self._waiting)
        self._patience = max(_GATHERING_SECONDS, _GATHERING_SHARE * (loop.time() - began))


def make_app(answerer: Answerer, limits: Limits, token: str | None) -> FastAPI:
    gate = serving.Gate(limits)
    guarded = serving.guarded_router(token)
    batcher = _Batcher(lambda rows: list(answerer.answers(rows)))
    record = answerer.record
    schema = {"requestBody": {"required": True, "content": {"application/json": {"schema": Texts.model_json_schema()}}}}

    @guarded.get("/run")
    async def run() -> dict[str, Any]:
        """What is served, and the server's limits."""
        about_the_run = {
            "kind": record.framing.kind,
            "labels": record.framing.labels,
            "text_columns": record.framing.text_columns,
        }
        return {
            "task": record.task,
            **about_the_run,
            "limits": limits.model_dump(include={"body_bytes", "rows", "queue"}),
        }

    @guarded.post("/predict", openapi_extra=schema)
    async def predict(request: Request) -> Response:
        """Answers with "predictions": for each text, its "prediction" and "confidence"."""
        async with gate.body(request) as body:
            serving.check_parts(body)
            asked = _parse(body)
            gate.within("rows", len(asked.texts))
            fields = answerer.fields(asked.top_k, asked.abstain)
            rows = list(rows_of_objects(asked.texts, record.framing))
            gate.within("answer_characters", max((sum(map(len, row.options)) for row in rows), default=0))
            always = dict.fromkeys(("prediction", "confidence"))
            predictions = [always | fields(answer) for answer in await batcher.answer(rows)]
        return Response(markup.json_line({"predictions": predictions}), media_type="application/json")

    chat_endpoint.add_routes(guarded, answerer, gate)
    app = serving.app_with(guarded, __doc__)
    chat_endpoint.shape_errors(app)
    return app


def _parse(body: bytes) -> Texts:
    try:
        return Texts.model_validate_json(body)
    except ValidationError as error:
        cause = f'{first_problem(error)}. Send JSON such as {{"texts": ["Where is my parcel?"]}}.'
        if error.errors()[0]["type"] == "json_invalid":
            raise HTTPException(400, cause) from error
        raise BbtIptError(cause) from error


def serve(answerer: Answerer, host: str, port: int, limits: Limits) -> None:
    def load(token: str | None) -> tuple[str, FastAPI]:
        answerer.load()
        return answerer.record.task, make_app(answerer, limits, token)

    serving.listen(host, port, load)
