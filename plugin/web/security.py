"""Protections that apply to every HTTP request."""

import asyncio
from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plugin.core.http import SECURITY_HEADERS, is_cross_origin


class SecurityMiddleware:
    """Times out stalled request bodies, rejects cross-origin writes, and adds security headers."""

    def __init__(self, app: ASGIApp, timeout_seconds: float) -> None:
        self._app = app
        self._timeout_seconds = timeout_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_body_complete = False

        async def receive_with_timeout() -> Message:
            nonlocal is_body_complete
            timeout = None if is_body_complete else self._timeout_seconds
            try:
                message = await asyncio.wait_for(receive(), timeout)
            except TimeoutError:
                raise HTTPException(
                    HTTPStatus.REQUEST_TIMEOUT, "The request stalled.", {"Connection": "close"}
                ) from None
            is_body_complete = not message.get("more_body")
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        app = self._app
        if scope["method"] not in ("GET", "HEAD") and is_cross_origin(Headers(scope=scope)):
            app = PlainTextResponse("Other sites may not post here.", HTTPStatus.FORBIDDEN)
        return await app(scope, receive_with_timeout, send_with_headers)
