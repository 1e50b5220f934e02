"""Running a blocking ASGI app outside the server's event loop."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class ThreadedApp:
    """Runs each HTTP request of `app` in a worker thread, with an event loop of its own.

    MONAI Label's endpoints are coroutines that call the app's blocking methods. In the server's
    event loop, a slow request, such as training with `run_sync`, would delay all others.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        server_loop = asyncio.get_running_loop()

        async def call_in_server_loop[T](function: Callable[[], Awaitable[T]]) -> T:
            async def call_function() -> T:
                return await function()

            future = asyncio.run_coroutine_threadsafe(call_function(), server_loop)
            return await asyncio.wrap_future(future)

        async def receive_message() -> Message:
            return await call_in_server_loop(receive)

        async def send_message(message: Message) -> None:
            await call_in_server_loop(lambda: send(message))

        async def handle_request() -> None:
            await self._app(scope, receive_message, send_message)

        return await run_in_threadpool(lambda: asyncio.run(handle_request()))
