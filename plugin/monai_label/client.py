"""Calling Antrum's API with the credentials of MONAI Label's current client."""

import os
import ssl
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from starlette.exceptions import HTTPException

from plugin.core.http import CLIENT_ADDRESS_HEADER, PROXY_TOKEN_HEADER, SESSION_HEADER

URL_VARIABLE, CERTIFICATE_VARIABLE, TOKEN_VARIABLE = (
    "ANTRUM_URL",
    "ANTRUM_CERTIFICATE",
    "ANTRUM_TOKEN",
)
"""The names of the environment variables that the launcher sets."""

_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class RequestContext:
    """The request that the server is handling. Without credentials, it acts as the server."""

    path: str = ""
    address: str = ""
    """The client's IP address, for the audit log."""
    authorization: str | None = None
    """A program's Authorization header."""
    session_secret: str | None = None
    """A browser's session cookie."""


_SERVER_CONTEXT = RequestContext()

request_context: ContextVar[RequestContext] = ContextVar("request_context", default=_SERVER_CONTEXT)
"""It has its default in the process that MONAI Label starts for a program's training request."""


def send_request(method: str, path: str, **options: Any) -> requests.Response:
    """Return the response of /api/`path`. An error is raised with its own status and detail."""
    context = request_context.get()
    headers = {"Authorization": f"Bearer {os.environ[TOKEN_VARIABLE]}"}
    if context.address:
        headers[CLIENT_ADDRESS_HEADER] = context.address
        headers[PROXY_TOKEN_HEADER] = os.environ[TOKEN_VARIABLE]
    if context.authorization is not None:
        headers["Authorization"] = context.authorization
    if context.session_secret is not None:
        headers[SESSION_HEADER] = context.session_secret
    url = f"{os.environ[URL_VARIABLE]}/api/{path}"
    try:
        response = _get_http_session().request(
            method, url, headers=headers, timeout=_TIMEOUT_SECONDS, **options
        )
    except requests.RequestException as error:
        raise HTTPException(HTTPStatus.BAD_GATEWAY, "`antrum serve` cannot be reached.") from error
    if not response.ok:
        is_json = response.headers.get("Content-Type") == "application/json"
        raise HTTPException(
            response.status_code, response.json()["detail"] if is_json else response.text
        )
    return response


def get_json(path: str, **query: object) -> Any:
    """Return the parsed JSON response to a GET of /api/`path`."""
    return send_request("GET", path, params=query).json()


@cache
def _get_http_session() -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # no proxy
    if certificate_path := os.environ[CERTIFICATE_VARIABLE]:
        session.mount("https://", _PinnedCertificateAdapter(certificate_path))
        session.verify = certificate_path
    return session


class _PinnedCertificateAdapter(HTTPAdapter):
    """Trusts Antrum's own certificate, which names the machine and not the loopback address."""

    def __init__(self, certificate_path: str) -> None:
        self._context = ssl.create_default_context(cafile=certificate_path)
        self._context.check_hostname = False
        self._context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        self._context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # as in ClientTlsConfig
        super().__init__()

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, ssl_context=self._context, assert_hostname=False, **kwargs)
