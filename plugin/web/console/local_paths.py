"""Paths within the console that a redirect or a link may lead back to."""

import re
from urllib.parse import quote, urlsplit

from fastapi import Request

MAX_PATH_LENGTH = 8000

# A browser reads a leading "//" as a host, treats "\" as "/", and removes tabs and line breaks.
_LOCAL_PATH = re.compile(r"/(?!/|log(in|out)\b)[!-\[\]-~]*")


def validate_local_path(path: str) -> str | None:
    """Return `path`, which may have a query, or None unless it is a page of this server."""
    return path if len(path) <= MAX_PATH_LENGTH and _LOCAL_PATH.fullmatch(path) else None


def get_requested_path(request: Request) -> str | None:
    """Return the path and query of a GET request, or else those of the page with the form."""
    if request.method != "GET":
        return get_referring_path(request)
    query = request.scope["query_string"].decode("latin-1")
    return _join_local_path(quote(request.scope["path"]), query)


def get_referring_path(request: Request) -> str | None:
    """Return the path and query in the Referer header, or None unless it names this server."""
    try:
        referrer = urlsplit(request.headers.get("Referer", ""))
    except ValueError:
        return None
    # A reverse proxy may rewrite Host, but not Sec-Fetch-Site.
    is_same_origin = request.headers.get("Sec-Fetch-Site") == "same-origin"
    if is_same_origin or referrer.netloc == request.headers.get("Host"):
        return _join_local_path(referrer.path, referrer.query)
    return None


def _join_local_path(path: str, query: str) -> str | None:
    return validate_local_path(f"{path}?{query}" if query else path)
