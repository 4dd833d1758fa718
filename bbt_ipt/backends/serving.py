"""What every server of ours shares: the address and token rules, the queue, and the limits on a request."""

import asyncio
import ipaddress
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import copy_context
from typing import Annotated

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect
from threadpoolctl import threadpool_limits

from bbt_ipt.backends import wire
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log

_UPLOAD_SECONDS = 120  # a stalled upload must not hold its place in the queue
_MOST_PARTS = 300_000
MODEL_THREAD = ThreadPoolExecutor(1)
"""It loads the model too. Each thread that runs torch gets a pool of workers, and two pools slow each other down."""


class Gate:
    def __init__(self, limits: wire.Limits) -> None:
        self._limits = limits
        self._waiting = 0

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """The request holds a place in the queue for the length of the block."""
        if self._waiting >= self._limits.queue:
            raise HTTPException(429, f"The queue of {self._limits.queue} is full. Try again.", {"Retry-After": "1"})
        self._waiting += 1
        try:
            yield await self._read(request)
        except BbtIptError as error:
            raise HTTPException(422, str(error)) from error
        except (ClientDisconnect, TimeoutError) as error:
            raise HTTPException(408, "The body did not arrive in time.") from error
        finally:
            self._waiting -= 1

    def within(self, limit: str, amount: int) -> None:
        if amount > (most := getattr(self._limits, limit)):
            raise HTTPException(413, f"The request has {amount:,} for {limit}, over the limit of {most:,}.")

    async def _read(self, request: Request) -> bytes:
        self.within("body_bytes", int(request.headers.get("content-length", 0)))
        body = bytearray()
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                self.within("body_bytes", len(body))
        return bytes(body)


def check_parts(body: bytes) -> None:
    """Parsing JSON takes many times a body's size, so one that can only be over the limits is never parsed."""
    openings = sum(map(body.count, (b"{", b"[", b'","', b'", "', b"null")))
    if openings > _MOST_PARTS or body.count(b",") > 8 * _MOST_PARTS:
        raise HTTPException(413, f"The request has over {_MOST_PARTS:,} parts. Send fewer texts at a time.")


def guarded_router(token: str | None) -> APIRouter:
    bearer = HTTPBearer(auto_error=False)

    async def authorize(given: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)]) -> None:
        if token and not (given and secrets.compare_digest(given.credentials.encode(), token.encode())):
            cause = f"The token is missing or wrong. Set {wire.TOKEN_VARIABLE} to the server's."
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})

    return APIRouter(prefix=wire.PREFIX, dependencies=[Depends(authorize)])


def app_with(guarded: APIRouter, description: str | None) -> FastAPI:
    app = FastAPI(title="bbt-ipt", description=description or "", version="1", redoc_url=None)

    @app.get(f"{wire.PREFIX}/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    app.include_router(guarded)
    return app


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int, load: Callable[[str | None], tuple[str, FastAPI]]) -> None:
    """`load` takes the token, and gives the name of what is served and its app."""
    host = "127.0.0.1" if host == "localhost" else host
    token = wire.read_token()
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
        name, app = MODEL_THREAD.submit(copy_context().run, load, token).result()
        listener.listen()
        shown = f"[{host}]" if ":" in host else host
        log.info("Serving %s at http://%s:%d", name, shown, listener.getsockname()[1])
        with threadpool_limits({"libscipy_openblas": 1}):  # numpy's pool would be a second one
            uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off")).run([listener])
