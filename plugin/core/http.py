"""HTTP rules that the console and the MONAI Label server share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from fastapi import Request, Response

SESSION_COOKIE = "antrum"
"""Browsers do not separate cookies by port, so on one host a login covers both servers."""

SESSION_HEADER = "Antrum-Session"
"""The header in which the MONAI Label server forwards a user's session secret to the API."""

CLIENT_ADDRESS_HEADER, PROXY_TOKEN_HEADER = "Antrum-Client-Address", "Antrum-Proxy-Token"
"""The address of the MONAI Label server's client, and the server's token, which vouches for it."""

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # ward computers are shared
}


def is_cross_origin(headers: Mapping[str, str]) -> bool:
    """Return whether a browser has sent the request from another origin.

    Browsers send Sec-Fetch-Site only over TLS or to localhost, and Origin with every write.
    """
    if fetch_site := headers.get("Sec-Fetch-Site"):
        return fetch_site not in ("same-origin", "none")
    return "Origin" in headers and urlsplit(headers["Origin"]).netloc != headers.get("Host")


def is_same_origin(headers: Mapping[str, str]) -> bool:
    """Return whether a browser confirms that the request is from this origin."""
    return ("Sec-Fetch-Site" in headers or "Origin" in headers) and not is_cross_origin(headers)


def set_session_cookie(
    response: Response, request: Request, secret: str, *, is_https: bool = False
) -> None:
    """Set the session cookie to `secret`, with the Secure attribute if the browser uses HTTPS."""
    # Behind a TLS proxy, only Origin or the caller knows the browser's scheme.
    has_https_origin = request.headers.get("Origin", "").startswith("https:")
    secure = is_https or request.url.scheme == "https" or has_https_origin
    response.set_cookie(SESSION_COOKIE, secret, httponly=True, samesite="lax", secure=secure)
