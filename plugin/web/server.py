"""The uvicorn server."""

import asyncio
import socket
import threading

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from plugin.core.addresses import create_server_socket
from plugin.core.settings import WebConfig

_FIRST_REQUEST_TIMEOUT_SECONDS = 20
# pynetdicom uses select(), which fails on file descriptors past 1023, so HTTP must not use them up.
_MAX_CONNECTIONS = 256
_LISTEN_BACKLOG = 64


class _LimitedH11Protocol(H11Protocol):
    """Adds what uvicorn lacks: a timeout for the first request, and a limit on connections."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._first_request_timer = self.loop.call_later(
            _FIRST_REQUEST_TIMEOUT_SECONDS, self._close_if_idle
        )
        if len(self.connections) > _MAX_CONNECTIONS:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._first_request_timer.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if not self.cycle:
            self.transport.close()


class WebServer:
    """Runs uvicorn on a thread. The constructor binds the port, so a conflict fails at startup."""

    def __init__(self, app: FastAPI, settings: WebConfig) -> None:
        server_socket = create_server_socket(settings.host, settings.port)
        # Inherited by each connection. Without it, a response in two writes is delayed by 40 ms.
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = server_socket.getsockname()[1]
        tls = settings.tls
        # No access log: a query may hold a patient's ID.
        config = uvicorn.Config(
            app,
            http=_LimitedH11Protocol,
            backlog=_LISTEN_BACKLOG,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=1,
            ssl_context_factory=(lambda *_: tls.create_ssl_context()) if tls else None,
        )
        config.load()  # here, so that an invalid certificate is an error at startup
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([server_socket],), name="web", daemon=True
        )

    def start(self) -> None:
        """Start serving requests."""
        self._thread.start()

    def stop(self) -> None:
        """Request a shutdown, and wait up to 2 s for it."""
        self._server.should_exit = True
        self._thread.join(2)
