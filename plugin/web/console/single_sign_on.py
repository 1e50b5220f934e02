"""Logging in through an OpenID Connect provider."""

from http import HTTPStatus
from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from plugin.auth.external_users import log_in_with_claims
from plugin.auth.oidc import FlowSecrets, open_oidc_client
from plugin.auth.passwords import LoginError
from plugin.auth.sessions import SESSION_LIFETIME
from plugin.core.http import set_session_cookie
from plugin.core.oidc_settings import CALLBACK_PATH, OidcConfig
from plugin.web.console.local_paths import validate_local_path
from plugin.web.console.login import render_login_form
from plugin.web.console.pages import redirect_to
from plugin.web.context import InstallationDependency, get_client_address

_COOKIE_PREFIX = "antrum-login-"  # followed by the state, so that each tab has its own
_FLOW_LIFETIME_SECONDS = 600
_MAX_RETURN_PATH_LENGTH = 1000  # so that the cookie stays under 4 kB

router = APIRouter()


async def _require_oidc_config(installation: InstallationDependency) -> OidcConfig:
    if installation.settings.web.oidc is None:
        raise HTTPException(HTTPStatus.NOT_FOUND, "Single sign-on is not configured.")
    return installation.settings.web.oidc


_ConfigDependency = Annotated[OidcConfig, Depends(_require_oidc_config)]


@router.get("/login/oidc")
def start_login(
    request: Request,
    installation: InstallationDependency,
    config: _ConfigDependency,
    return_path: Annotated[str, Query(alias="to")] = "/",
    fresh: bool = False,
) -> Response:
    """Redirect to the provider. With `fresh`, it asks for the credentials in any case."""
    return_path = return_path if len(return_path) <= _MAX_RETURN_PATH_LENGTH else "/"
    # Otherwise the provider's own session would let anyone resume one that ended while idle.
    idle_minutes = installation.settings.web.idle_minutes
    max_age_seconds = 60 * idle_minutes if idle_minutes else SESSION_LIFETIME.total_seconds()
    flow = FlowSecrets.generate()
    try:
        with open_oidc_client(config) as client:
            url = client.build_authorisation_url(flow, 0 if fresh else int(max_age_seconds))
    except LoginError as error:
        return render_login_form(
            request, HTTPStatus.BAD_GATEWAY, str(error), return_path, fresh=fresh
        )
    response = redirect_to(url)
    response.set_cookie(
        _COOKIE_PREFIX + flow.state,
        f"{flow.nonce}.{flow.code_verifier}.{quote(return_path, safe='')}",
        _FLOW_LIFETIME_SECONDS,
        path=CALLBACK_PATH,
        secure=config.redirect_url.startswith("https:"),
        httponly=True,
    )
    return response


@router.get(CALLBACK_PATH)
def complete_login(
    request: Request,
    installation: InstallationDependency,
    config: _ConfigDependency,
    state: str = "",
    code: str = "",
    provider_error: Annotated[str, Query(alias="error", pattern=r"^\w{0,64}$")] = "",
) -> Response:
    """Verify the provider's response, and redirect to the requested page with a session."""
    cookie_name = _COOKIE_PREFIX + state
    if len(values := request.cookies.get(cookie_name, "").split(".", 2)) != len(
        FlowSecrets._fields
    ):
        message = (
            "This login has expired, or was started in another browser or under another host name. "
            "Try again."
        )
        return render_login_form(request, HTTPStatus.BAD_REQUEST, message, "/")
    nonce, code_verifier, encoded_path = values
    return_path = validate_local_path(unquote(encoded_path)) or "/"
    try:
        if not code:
            raise LoginError(f"The provider did not log you in ({provider_error or 'no code'}).")
        with open_oidc_client(config) as client:
            claims = client.fetch_claims(code, FlowSecrets(state, nonce, code_verifier))
        secret = log_in_with_claims(
            installation.database, config, claims, get_client_address(request)
        )
    except LoginError as error:
        response = render_login_form(
            request, HTTPStatus.UNAUTHORIZED, str(error), return_path, fresh=True
        )
    else:
        response = redirect_to(return_path)
        set_session_cookie(
            response, request, secret, is_https=config.redirect_url.startswith("https:")
        )
    response.delete_cookie(cookie_name, CALLBACK_PATH)
    return response
