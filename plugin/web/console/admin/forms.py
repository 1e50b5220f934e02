"""What the forms of the administration pages share."""

from http import HTTPStatus
from typing import Annotated

from fastapi import Form, Request, Response

from plugin.auth.passwords import MIN_PASSWORD_LENGTH, TooManyAttemptsError
from plugin.core.errors import ApplicationError, ConflictError
from plugin.web.console.pages import render_page

TextField = Annotated[str, Form()]
"""It has no constraints, so that the form's own page can say what is invalid."""


def render_form_page(
    request: Request, template_name: str, error: Exception | None, /, **variables: object
) -> Response:
    """Return a page in templates/admin, with the message and the HTTP status of `error`."""
    match error:
        case None:
            status_code = HTTPStatus.OK
        case ConflictError():
            status_code = HTTPStatus.CONFLICT
        case TooManyAttemptsError():
            status_code = HTTPStatus.TOO_MANY_REQUESTS
        case _:
            status_code = HTTPStatus.BAD_REQUEST
    return render_page(
        request,
        f"admin/{template_name}",
        status_code,
        error_message=str(error or ""),
        completed_action=request.query_params.get("done", ""),
        min_password_length=MIN_PASSWORD_LENGTH,
        **variables,
    )


def require_matching_passwords(password: str, repeated_password: str) -> None:
    """Raise ApplicationError if the two entries of a new password differ."""
    if password != repeated_password:
        raise ApplicationError("The two entries of the new password differ.")
