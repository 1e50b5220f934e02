"""The adapter that keeps MONAI Label's blocking endpoints out of the server's event loop."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from plugin.monai_label.threaded_app import ThreadedApp


def test_blocked_request_does_not_delay_another():
    barrier, sent_messages = threading.Barrier(2, timeout=10), []

    async def echo_message(scope, receive, send):
        barrier.wait()  # blocks until the other request is being handled too
        await send(await receive())

    async def receive():
        return {"body": b"request"}

    async def send(message):
        sent_messages.append(message)

    async def send_requests():
        app = ThreadedApp(echo_message)
        await asyncio.gather(*(app({"type": "http"}, receive, send) for _ in range(2)))

    with ThreadPoolExecutor(1) as executor:  # Playwright may have an event loop in this thread
        executor.submit(asyncio.run, send_requests()).result()
    assert sent_messages == [{"body": b"request"}] * 2
