"""The checks that every request passes before it reaches MONAI Label.

Unprotected, MONAI Label lets any client or web page read files on this machine and replace weights.
"""

import re
import secrets
from http import HTTPStatus

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plugin.core.http import SECURITY_HEADERS, SESSION_COOKIE, is_cross_origin
from plugin.monai_label import client

_TOKEN_ROUTES = {
    "GET": r"/info/?|/train/?|/datastore/?|/datastore/(image|label)(/info)?",
    "HEAD": r"/datastore/image",
    "POST": r"/infer/antrum|/activelearning/\w+|/train/(antrum)?",
    "PUT": r"/datastore/label",
}
# Without GET /train/, whose log of a program's training job a blind reviewer must not read.
_SESSION_ROUTES = {
    "GET": r"/review/session|/info/?|/datastore/(image|label)(/info)?",
    "POST": r"/review/lease|/infer/antrum|/activelearning/\w+|/train/antrum",
    "PUT": r"/datastore/label",
    "DELETE": r"/review/session",
}
_PUBLIC_ROUTES = {"GET": r"/|/review/static/[\w.-]+", "POST": r"/review/session"}

_LOOPBACK_HOST = r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?"
_CSRF_HEADER = "X-CSRF-Token"
_MAX_BODY_BYTES = 2**20


class AuthorisationMiddleware:
    """Passes on only allowed routes, with a bounded body, and a label token or a user's session.

    `page_app` serves the review page and its login, and `monai_label_app` everything else.
    """

    def __init__(self, monai_label_app: ASGIApp, page_app: ASGIApp) -> None:
        self._monai_label_app = monai_label_app
        self._page_app = page_app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._monai_label_app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        request, path = Request(scope), scope["path"]
        try:
            _validate_origin(request)
            context = _build_context(request)
            client.request_context.set(context)
            await run_in_threadpool(_authorise_request, request, context)
            _validate_body_length(request)
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code)
            return await response(scope, receive, send_with_headers)
        if path == "/" or path.startswith("/review/"):
            return await self._page_app(scope, receive, send_with_headers)
        del MutableHeaders(scope=scope)["Origin"]  # MONAI Label's CORS would allow any origin
        if context.session_secret is not None and path.startswith("/train/"):
            # Otherwise a subprocess starts the job with the server's token, and not as the user.
            scope["query_string"] = b"run_sync=true"
        return await self._monai_label_app(scope, receive, send_with_headers)


def _matches_route(routes: dict[str, str], request: Request) -> bool:
    pattern = routes.get(request.method)
    return bool(pattern and re.fullmatch(pattern, request.scope["path"]))


def _validate_origin(request: Request) -> None:
    """Raise HTTPException on a request from another origin's page, other than a link to `/`."""
    headers = request.headers
    if is_cross_origin(headers) and (request.method, request.scope["path"]) != ("GET", "/"):
        raise HTTPException(
            HTTPStatus.FORBIDDEN, "Pages of other origins may not call this server."
        )
    # DNS rebinding makes a foreign page same-origin. Such a page has no token, and fails TLS.
    if (
        request.scope["scheme"] == "http"
        and "Authorization" not in headers
        and not re.fullmatch(_LOOPBACK_HOST, headers.get("Host", ""))
    ):
        raise HTTPException(
            HTTPStatus.MISDIRECTED_REQUEST,
            "Without TLS, the Host header must be localhost or a loopback address.",
        )


def _build_context(request: Request) -> client.RequestContext:
    """Return the request's credentials. Only a public route has none."""
    path, address = request.scope["path"], request.client.host if request.client else ""
    if _matches_route(_PUBLIC_ROUTES, request):
        return client.RequestContext(path, address)
    if "Authorization" in request.headers:
        return client.RequestContext(path, address, authorization=request.headers["Authorization"])
    secret = request.cookies.get(SESSION_COOKIE, "")
    if not re.fullmatch(r"[\w-]+", secret, re.ASCII):
        raise HTTPException(HTTPStatus.UNAUTHORIZED, "Log in, or send a valid token.")
    return client.RequestContext(path, address, session_secret=secret)


def _authorise_request(request: Request, context: client.RequestContext) -> None:
    if context.authorization is not None:
        if client.get_json("token")["scope"] != "label":
            raise HTTPException(HTTPStatus.FORBIDDEN, "This needs a token made with --label.")
        routes = _TOKEN_ROUTES
    elif context.session_secret is not None:
        _validate_csrf_token(request, client.get_json("session")["csrf"])
        routes = _SESSION_ROUTES
    else:
        routes = _PUBLIC_ROUTES
    if not _matches_route(routes, request):
        raise HTTPException(HTTPStatus.FORBIDDEN, "Antrum does not allow this part of MONAI Label.")


def _validate_csrf_token(request: Request, expected_token: str) -> None:
    """Raise a 401 on a token other than `expected_token`, such as from an earlier user's open tab.

    A GET may omit the token, because an <img> cannot send one.
    """
    token = request.headers.get(_CSRF_HEADER, "")
    if request.method == "GET" and not token:
        return
    if not secrets.compare_digest(token.encode(), expected_token.encode()):
        raise HTTPException(HTTPStatus.UNAUTHORIZED, "This page is from another login.")


def _validate_body_length(request: Request) -> None:
    headers = request.headers
    if "Transfer-Encoding" in headers or int(headers.get("Content-Length", 0)) > _MAX_BODY_BYTES:
        raise HTTPException(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"A request must state its length, of at most {_MAX_BODY_BYTES:,} bytes.",
        )
