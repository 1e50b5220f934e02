"""Attributing the audit events of every HTTP request to the client's address."""

from ipaddress import ip_address

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from plugin.auth.tokens import MONAI_LABEL_TOKEN_NAME, find_token
from plugin.core.events import set_client_address
from plugin.core.http import CLIENT_ADDRESS_HEADER, PROXY_TOKEN_HEADER
from plugin.database.engine import Database
from plugin.web.context import get_client_address


class ClientAddressMiddleware:
    """Sets the address that `record_event` adds to each event of the request."""

    def __init__(self, app: ASGIApp, database: Database) -> None:
        self._app = app
        self._database = database

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        address = await self._find_forwarded_address(request) or get_client_address(request)
        with set_client_address(address):
            return await self._app(scope, receive, send)

    async def _find_forwarded_address(self, request: Request) -> str | None:
        """Return the address of MONAI Label's client. No other caller may state an address."""
        try:
            address = ip_address(request.headers.get(CLIENT_ADDRESS_HEADER, ""))
        except ValueError:
            return None
        secret = request.headers.get(PROXY_TOKEN_HEADER, "")
        token = await run_in_threadpool(find_token, self._database, secret)
        return str(address) if token and token.name == MONAI_LABEL_TOKEN_NAME else None
