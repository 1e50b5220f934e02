"""The login form, logging in and logging out."""

import secrets
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from plugin.auth import passwords, sessions
from plugin.core.errors import PermissionDeniedError
from plugin.core.http import SESSION_COOKIE, is_same_origin, set_session_cookie
from plugin.web.console.local_paths import MAX_PATH_LENGTH, get_requested_path, validate_local_path
from plugin.web.console.pages import redirect_to, render_page
from plugin.web.context import InstallationDependency, get_client_address

_TextField = Annotated[str, Form(max_length=1000)]

router = APIRouter()


def render_login_form(
    request: Request,
    status_code: int,
    error_message: str = "",
    return_path: str = "",
    *,
    fresh: bool = False,
) -> Response:
    """Return the login page. It leads to `return_path`, by default the requested page.

    With `fresh`, single sign-on asks for the credentials even if the provider has a session.
    """
    return render_page(
        request,
        "login.html",
        status_code,
        error_message=error_message,
        has_oidc=request.app.state.context.installation.settings.web.oidc is not None,
        fresh=fresh,
        return_path=return_path or get_requested_path(request) or "/",
    )


@router.get("/login")
async def show_login_form(request: Request) -> Response:
    """Return the login page."""
    return render_login_form(request, HTTPStatus.OK)


@router.post("/login")
def log_in(
    request: Request,
    installation: InstallationDependency,
    name: _TextField = "",
    password: _TextField = "",
    return_path: Annotated[str, Form(alias="to", max_length=MAX_PATH_LENGTH)] = "/",
) -> Response:
    """Return a redirect that sets the session cookie, or the form with an error message."""
    address = get_client_address(request)
    try:
        secret = passwords.log_in(installation.database, name, password, address)
    except passwords.TooManyAttemptsError as error:
        return render_login_form(request, HTTPStatus.TOO_MANY_REQUESTS, str(error), return_path)
    except passwords.LoginError as error:
        return render_login_form(request, HTTPStatus.UNAUTHORIZED, str(error), return_path)
    response = redirect_to(validate_local_path(return_path) or "/")
    set_session_cookie(response, request, secret)
    return response


@router.post("/logout")
def log_out(
    request: Request, installation: InstallationDependency, csrf: _TextField = ""
) -> Response:
    """End the browser's session, if it has one, and redirect to the login page.

    A tab from an earlier login has a stale `csrf`, so a same-origin request needs none.
    """
    response = redirect_to("/login")
    if SESSION_COOKIE not in request.cookies:
        return response
    if user_session := sessions.find_session(installation, request.cookies[SESSION_COOKIE]):
        has_valid_token = secrets.compare_digest(csrf.encode(), user_session.csrf.encode())
        if not (has_valid_token or is_same_origin(request.headers)):
            raise PermissionDeniedError("You are still logged in. Use Log out on this page.")
        sessions.end_session(installation.database, user_session)
    response.delete_cookie(SESSION_COOKIE)
    return response
