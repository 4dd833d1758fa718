"""What the servers share that return only text. The model's tokenizer runs here, and its weights are never read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx

from bbt_ipt.backends import wire
from bbt_ipt.backends.connection import Connection
from bbt_ipt.backends.protocol import Backend, Host
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Decoding, Generated, Inputs, Spelling

Ids = Sequence[int]


class TextServer(Backend):
    product: str
    key_variable: str
    """Where the server itself takes its API key from."""

    def __init__(self, host: Host, name: str) -> None:
        if host.expected is None:
            raise BbtIptError(f"{self.product} serves ist, baseline, predict and evaluate. Leave out --backend here.")
        self.info = host.expected.model
        self._expected = host.expected
        if self.info.family != "causal":
            raise BbtIptError(f"{self.product} is used for causal models, and {name} is none. Leave out --backend.")
        scheme, _, address = str(host.placement.address).partition("://")
        url = f"{'https' if scheme.endswith('+https') else 'http'}://{address.rstrip('/').removesuffix('/v1')}"
        self._server = Connection(url, wire.read_token(self.key_variable))  # our own token is for our own server
        self._encoder = host.text_encoder(name)
        with self._expecting_its_replies():
            self._check()

    @contextmanager
    def _expecting_its_replies(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise self._refusal(
                f"gave a reply that {self.product} would not ({type(error).__name__}: {first_line(error)}). "
                "Check --backend, and any proxy in front of it."
            ) from error

    def _check(self) -> None:
        """Refuses a server that holds something else than is expected."""
        raise NotImplementedError

    def _complete(
        self, candidates: Adaptation, contexts: Sequence[Ids], decoding: Decoding, stops: list[int]
    ) -> list[list[Ids]]:
        """[K][N]: each answer's tokens, with the one that ended it unless it was cut."""
        raise NotImplementedError

    def generate(self, candidates: Adaptation, inputs: Inputs, decoding: Decoding) -> list[list[Generated]]:
        decoding = decoding._replace(max_new_tokens=self._encoder.most_new_tokens(decoding.max_new_tokens))
        rows = self._encoder.encode(inputs, 0, decoding.max_new_tokens)
        stops = self._encoder.stops(inputs.multiline)
        with self._expecting_its_replies(), track("Generating", is_minor=True):
            made = self._complete(candidates, [row.context for row in rows], decoding, stops)
            return [
                [self._encoder.generated(ids, inputs, row.shortened) for ids, row in zip(answers, rows, strict=True)]
                for answers in made
            ]

    def spell(self, texts: Sequence[str]) -> Spelling:
        return self._encoder.spell(texts)

    def traffic(self) -> dict[str, int]:
        return self._server.traffic()

    def close(self) -> None:
        self._server.close()

    def _read(self, route: str) -> Any:
        return self._content(self._server.send(route))

    def _content(self, reply: httpx.Response) -> Any:
        if reply.status_code in (401, 403):
            raise self._refusal(f"wants another API key. Set it in {self.key_variable}.")
        try:
            content = reply.json()
        except ValueError:
            content = None
        if reply.is_success and content is not None:
            return content
        if reply.is_success or (reply.status_code == 404 and reply.request.method == "GET"):
            raise self._refusal(f"is not a {self.product} server. Check --backend.")
        error = content.get("error", content) if isinstance(content, dict) else None
        cause = first_line(Exception(error.get("message", error) if isinstance(error, dict) else reply.reason_phrase))
        raise self._refusal(f"answered {reply.status_code} ({cause}). {self._advice(cause)}")

    def _advice(self, cause: str) -> str:
        return "Read its log, and add --resume."

    def _refusal(self, what: str) -> BbtIptError:
        return BbtIptError(f"The server at {self._server.shown} {what}")
