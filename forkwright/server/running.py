"""The server process: binds the port, serves, and drains on SIGTERM or SIGINT."""

import asyncio
import gc
import os
import socket
import sys
import time
from types import FrameType

import uvicorn
from starlette.applications import Starlette

from forkwright.protocol.errors import InputError
from forkwright.server.middleware.admission import AdmissionControl
from forkwright.server.service import Service

BACKLOG = 2048
KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so that they never send on one that is closing."""
FLUSH_SECONDS = 2
"""How long clients get to read their last events at shutdown, once every session has ended."""


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        reason = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """A uvicorn server that keeps listening while it drains, for `/health` and for `fw.connect` clients."""

    def __init__(self, app: Starlette) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        super().__init__(config)
        self._service: Service = app.state.service
        self._admission: AdmissionControl = app.state.admission
        self._deadline = 0.0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        tune_garbage_collector()
        for listener in sockets or ():
            print(f"Serving {self._service.model} at {url_of(listener)}", flush=True)
            if self._service.has_playground and sys.stderr.isatty():
                print("Open that address in a browser for the playground.", file=sys.stderr)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal starts the drain, and a second cuts it short."""
        timeout = 0 if self._admission.is_draining else self._service.limits.drain_seconds
        self._deadline = time.monotonic() + timeout
        self._admission.is_draining = True

    async def on_tick(self, counter: int) -> bool:
        if self._admission.is_draining and (
            not self._admission.sessions or time.monotonic() > self._deadline
        ):
            await asyncio.to_thread(self._service.backend.close)
            return True
        return await super().on_tick(counter)


def tune_garbage_collector() -> None:
    """A full collection pauses every stream. Spare it the imported modules, and make it rare.

    It changes the whole process, so a `Runtime` leaves it to the program that owns that.
    """
    gc.freeze()
    gc.set_threshold(10_000)
