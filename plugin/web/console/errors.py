"""The console's error page, and its wording."""

from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError

from plugin.auth.sessions import find_session
from plugin.core.http import SESSION_COOKIE
from plugin.runtime.polling_loop import DATABASE_ERRORS
from plugin.web.console.local_paths import get_referring_path, get_requested_path
from plugin.web.console.pages import render_page

_DEFAULT_TITLE = "That could not be done"
_TITLES: dict[int, str] = {
    HTTPStatus.FORBIDDEN: "That is not allowed",
    HTTPStatus.NOT_FOUND: "Nothing was found",
    HTTPStatus.UNPROCESSABLE_CONTENT: "A value is not valid",
    HTTPStatus.INTERNAL_SERVER_ERROR: "Something went wrong",
    HTTPStatus.SERVICE_UNAVAILABLE: "Antrum cannot do that now",
}
_MESSAGES_BY_PHRASE = {
    HTTPStatus.NOT_FOUND.phrase: "There is no page at this address.",
    HTTPStatus.METHOD_NOT_ALLOWED.phrase: (
        "This address cannot be used that way. Use the links and buttons on Antrum's pages."
    ),
}
"""For the framework's own errors, whose message is only the status phrase."""

_PROBLEMS_BY_ERROR_TYPE = {
    "missing": "is missing",
    "string_too_long": "is longer than {max_length} characters",
    "greater_than_equal": "must be at least {ge}",
    "less_than_equal": "must be at most {le}",
    "int_parsing": "must be a whole number",
    "date_from_datetime_parsing": "must be a date, such as 2026-03-31",
    "enum": "is not one of the choices",
    "literal_error": "is not one of the choices",
}


def render_error_page(request: Request, status_code: int, message: str) -> Response:
    """Return the error page, with the user's navigation and a link to the referring page."""
    if not hasattr(request.state, "user_session") and SESSION_COOKIE in request.cookies:
        with suppress(*DATABASE_ERRORS, OSError):
            installation = request.app.state.context.installation
            request.state.user_session = find_session(installation, request.cookies[SESSION_COOKIE])
    previous_path = get_referring_path(request)
    if request.method == "GET" and previous_path == get_requested_path(request):
        previous_path = None
    return render_page(
        request,
        "error.html",
        status_code,
        title=_TITLES.get(status_code, _DEFAULT_TITLE),
        message=_MESSAGES_BY_PHRASE.get(message, message),
        previous_path=previous_path,
    )


def describe_validation_error(error: RequestValidationError) -> str:
    """Return one sentence in plain words for each invalid field."""
    return " ".join(dict.fromkeys(map(_describe_field_error, error.errors())))


def _describe_field_error(detail: Mapping[str, Any]) -> str:
    source, *location = detail["loc"]
    if source == "path":
        return _MESSAGES_BY_PHRASE[HTTPStatus.NOT_FOUND.phrase]
    subject = f"The field “{str(location[0]).replace('_', ' ')}”" if location else "The form"
    problem = _PROBLEMS_BY_ERROR_TYPE.get(detail["type"], "has a value that Antrum cannot use")
    return f"{subject} {problem.format_map(detail.get('ctx', {}))}."
