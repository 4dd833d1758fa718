"""Forward passes on a `bbt-ipt serve` process. No model, not even its tokenizer, is loaded here."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

import httpx
import numpy as np
from pydantic import TypeAdapter

from bbt_ipt.backends import wire
from bbt_ipt.backends.connection import Connection
from bbt_ipt.backends.protocol import Backend, Host, Reading
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.measuring import Measurement
from bbt_ipt.core.records import Decoding, Example, Generated, Inputs, ModelInfo, Spelling

Answer = TypeVar("Answer")
_MOST_PASSES_PER_REQUEST = 4096  # keeps an answer well inside the time-out, and a retry cheap


def connect(host: Host, name: str) -> Backend:
    return HttpBackend(str(host.placement.address), host.placement.requested_model)


class HttpBackend(Backend):
    def __init__(self, url: str, model: str | None = None) -> None:
        self._server = Connection(url.rstrip("/").removesuffix(wire.PREFIX) + wire.PREFIX, wire.read_token())
        self._shown = self._server.shown
        self.model_seconds = 0.0
        """The server's time in the model, by its own account."""
        reply = self._send("model")
        try:
            described = reply.json()
            self.info = TypeAdapter(ModelInfo).validate_python(described["model"])
            self._limits = wire.Limits(**described["limits"])
        except (ValueError, KeyError, TypeError) as error:
            raise BbtIptError(f"{self._shown} is not a bbt-ipt server. Check --backend.") from error
        if described.get("protocol") != wire.PROTOCOL:
            raise BbtIptError(f"The server at {self._shown} is of another release. Install the same one on both sides.")
        if model and not f"/{self.info.name}".endswith("/" + model.removeprefix("./").strip("/")):
            raise BbtIptError(f"The server holds {self.info.name}, not {model}. Leave out --model.")

    def log_probs(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        def read(reply: httpx.Response) -> np.ndarray:
            return wire.unpack(reply.content)[0]["scores"]

        return np.concatenate(
            [wire.join_rows(self._ask("score", few, inputs, read)) for few in self._split(candidates)]
        )

    def generate(self, candidates: Adaptation, inputs: Inputs, decoding: Decoding) -> list[list[Generated]]:
        def read(reply: httpx.Response) -> list[list[Generated]]:
            said = reply.json()
            answers = list(map(Generated, *(said[name] for name in wire.ANSWER_FIELDS)))
            rows = said["rows"]
            return [answers[first : first + rows] for first in range(0, len(answers), rows)]

        parts = (self._ask("generate", few, inputs, read, **decoding._asdict()) for few in self._split(candidates))
        return [answers for part in parts for answers in wire.join_answers(part)]

    def _split(self, candidates: Adaptation) -> list[Adaptation]:
        fitting = self._limits.body_bytes // 4 // max(1, candidates.values[0].nbytes)
        return candidates.split(-(-len(candidates) // max(1, min(self._limits.population, fitting))))

    def states(self, candidate: Adaptation, inputs: Inputs) -> Reading:
        parts = self._ask("states", candidate, inputs, lambda reply: wire.unpack(reply.content)[0])
        return wire.join_readings([Reading(part["scores"], part["states"]) for part in parts])

    def survey(self, inputs: Inputs, layers: int | None) -> Arrays:
        request = asdict(inputs.take(range(min(len(inputs), self._limits.rows)))) | {"layers": layers}
        body = wire.pack(Prompts.none(self.info.hidden_size).arrays(), request)
        return wire.unpack(self._send("survey", body).content)[0]

    def token_losses(self, candidates: Adaptation, inputs: Inputs) -> np.ndarray:
        def read(reply: httpx.Response) -> np.ndarray:
            return wire.unpack(reply.content)[0]["losses"]

        parts = (self._ask("token-losses", few, inputs, read) for few in self._split(candidates))
        return np.concatenate([np.concatenate(by_rows, 1) for by_rows in parts])

    def measure(self, candidate: Adaptation, inputs: Inputs, wanted: Measurement) -> Arrays:
        body = wire.pack(
            candidate.arrays(), asdict(inputs) | {"measurement": asdict(wanted), "approximate": candidate.approximate}
        )
        return wire.unpack(self._send("measure", body).content)[0]

    def spell(self, texts: Sequence[str]) -> Spelling:
        inputs = Inputs("generation", "{text}", 8, tuple(map(Example, texts)))
        parts = self._ask("spell", Prompts.none(self.info.hidden_size), inputs, httpx.Response.json)
        tokens, readable, writable = ([x for part in parts for x in part[name]] for name in Spelling._fields[:3])
        return Spelling(tokens, readable, writable, parts[0]["longest_answer"])

    def traffic(self) -> dict[str, int]:
        return self._server.traffic()

    def close(self) -> None:
        self._server.close()

    def _ask(
        self,
        route: str,
        candidates: Adaptation,
        inputs: Inputs,
        read: Callable[[httpx.Response], Answer],
        **more: object,
    ) -> list[Answer]:
        """One answer for each run of rows, halving the rows until a request fits the server's limits."""
        rows = len(inputs)
        if rows == 1 or rows <= min(self._limits.rows, _MOST_PASSES_PER_REQUEST // len(candidates)):
            known_by = {"fingerprint": self.info.fingerprint, "weights": self.info.weights}
            request = asdict(inputs) | {"approximate": candidates.approximate} | known_by | more
            body = wire.pack(candidates.arrays(), request)
            if len(body) <= self._limits.body_bytes:
                return [read(self._send(route, body))]
            if rows == 1:
                raise BbtIptError("One candidate and one row are over the server's limit. Raise its --max-body-mb.")
        halves = (inputs.take(range(rows // 2)), inputs.take(range(rows // 2, rows)))
        return [answer for half in halves for answer in self._ask(route, candidates, half, read, **more)]

    def _send(self, route: str, body: bytes | None = None) -> httpx.Response:
        posted: dict[str, Any] = {"content": body, "headers": {"Content-Type": wire.MEDIA_TYPE}} if body else {}
        reply = self._server.send(route, **posted)
        if reply.is_success:
            self.model_seconds += float(reply.headers.get(wire.MODEL_SECONDS, 0))
            return reply
        try:
            cause = str(reply.json()["detail"])
        except (ValueError, KeyError, TypeError):
            cause = reply.reason_phrase
        if reply.status_code == 404:
            cause = "It is not a bbt-ipt server. Check --backend."
        raise BbtIptError(f"The server at {self._shown} answered {reply.status_code}: {cause}")
