"""Requests to a server, repeated while it is busy, loading or gone."""

import threading
from collections import Counter
from typing import Any

import httpx
import tenacity

from bbt_ipt.backends.patience import patience
from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.progress import log

_TIMEOUT = httpx.Timeout(600, connect=10)
_FIRST_PATIENCE = 5.0
_PATIENCE_WHEN_BUSY = 600.0
_PAUSES = tenacity.wait_exponential(0.1, max=4)
_BUSY = 429
_NOT_READY = (502, 503, 504)


class _NoAnswer(Exception):
    def __init__(self, cause: str, seconds: float) -> None:
        super().__init__(cause)
        self.seconds = seconds
        """How long it is worth waiting."""


class Connection:
    """Several threads may use it at once."""

    def __init__(self, url: str, token: str | None) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise BbtIptError(f"--backend is not an address ({first_line(error)}). Give HOST:PORT.") from error
        self.shown = f"{address.scheme}://{address.netloc.decode()}"
        self._client = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=_TIMEOUT,
            trust_env=address.host not in ("127.0.0.1", "localhost", "::1"),  # no proxy for this machine
        )
        self._traffic = Counter(requests=0, bytes_sent=0, bytes_received=0)
        self._lock = threading.Lock()
        self._has_answered = self._is_waiting = False

    def send(self, route: str, once: bool = False, **body: Any) -> httpx.Response:
        """A GET, or with a body a POST. What the status means is left to the caller."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_NoAnswer),
            wait=_PAUSES,
            stop=lambda state: once or state.idle_for >= _failure(state).seconds,
            before_sleep=self._announce,
            reraise=True,
        )
        try:
            return retrying(self._attempt, self._client.build_request("POST" if body else "GET", route, **body))
        except _NoAnswer as error:
            raise BbtIptError(
                f"The server at {self.shown} does not answer ({error}). Start it, and add --resume."
            ) from error

    def _attempt(self, request: httpx.Request) -> httpx.Response:
        self._count(requests=1, bytes_sent=len(request.content))
        try:
            reply = self._client.send(request)
        except httpx.TransportError as error:  # a reply that is cut off is one too
            seconds = patience() if self._has_answered else min(_FIRST_PATIENCE, patience())
            raise _NoAnswer(first_line(error), seconds) from error
        self._count(bytes_received=len(reply.content))
        self._has_answered = True
        status = reply.status_code
        if status in (_BUSY, *_NOT_READY):
            raise _NoAnswer(f"status {status}", max(patience(), _PATIENCE_WHEN_BUSY if status == _BUSY else 0))
        self._is_waiting = False
        return reply

    def _announce(self, state: tenacity.RetryCallState) -> None:
        if not self._is_waiting:
            log.info("Waiting for the server at %s (%s).", self.shown, _failure(state))
        self._is_waiting = True

    def _count(self, **more: int) -> None:
        with self._lock:
            self._traffic.update(more)

    def traffic(self) -> dict[str, int]:
        return dict(self._traffic)

    def close(self) -> None:
        self._client.close()


def _failure(state: tenacity.RetryCallState) -> Any:
    return state.outcome and state.outcome.exception()
