"""Dependencies that authenticate and authorise a request, by API token or by user session."""

import secrets
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import Depends, Form, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from plugin.auth.sessions import find_session
from plugin.auth.tokens import MONAI_LABEL_TOKEN_NAME, find_token
from plugin.core.http import SESSION_COOKIE, SESSION_HEADER
from plugin.database.tables import Token, TokenScope, UserSession
from plugin.review.annotator import Annotator
from plugin.web.context import InstallationDependency

_POLL_HEADER = "Antrum-Poll"

_BearerCredentials = Annotated[
    HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
]


def _require_scope(scope: TokenScope) -> Any:
    """Return a dependency that provides the request's token, if that allows `scope`."""

    def authorise_token(installation: InstallationDependency, bearer: _BearerCredentials) -> Token:
        token = find_token(installation.database, bearer.credentials) if bearer else None
        if token is None:
            raise HTTPException(
                HTTPStatus.UNAUTHORIZED, "A valid token is needed.", {"WWW-Authenticate": "Bearer"}
            )
        if not token.scope.includes_scope(scope):
            raise HTTPException(HTTPStatus.FORBIDDEN, f"This needs a token made with --{scope}.")
        return token

    return Depends(authorise_token)


AnyToken = Annotated[Token, _require_scope(TokenScope.SEND)]
ReadToken = Annotated[Token, _require_scope(TokenScope.READ)]
LabelToken = Annotated[Token, _require_scope(TokenScope.LABEL)]


async def _require_monai_label_token(token: LabelToken) -> Token:
    if token.name != MONAI_LABEL_TOKEN_NAME:
        raise HTTPException(HTTPStatus.FORBIDDEN, "Only `antrum label` may act for a user.")
    return token


MonaiLabelToken = Annotated[Token, Depends(_require_monai_label_token)]


def _require_forwarded_session(
    request: Request, installation: InstallationDependency, _: MonaiLabelToken
) -> UserSession:
    # The review page polls with GET, and renews its lease, without its user.
    is_activity = request.method != "GET" and not request.url.path.endswith("/lease")
    secret = request.headers.get(SESSION_HEADER, "")
    user_session = find_session(installation, secret, is_activity=is_activity)
    if user_session is None:
        raise HTTPException(HTTPStatus.UNAUTHORIZED, "Log in to go on.")
    return user_session


ForwardedSession = Annotated[UserSession, Depends(_require_forwarded_session)]


async def _require_annotator(
    request: Request, installation: InstallationDependency, token: LabelToken
) -> Annotator:
    """Return the user whose session the MONAI Label server forwards, or else the token."""
    if SESSION_HEADER not in request.headers:
        return Annotator(token.principal)
    await _require_monai_label_token(token)
    user_session = await run_in_threadpool(_require_forwarded_session, request, installation, token)
    return Annotator.from_user(user_session.user)


CurrentAnnotator = Annotated[Annotator, Depends(_require_annotator)]


def _require_session(request: Request, installation: InstallationDependency) -> UserSession:
    secret = request.cookies.get(SESSION_COOKIE, "")
    is_activity = _POLL_HEADER not in request.headers
    user_session = find_session(installation, secret, is_activity=is_activity)
    if user_session is None:
        raise HTTPException(HTTPStatus.UNAUTHORIZED, "Log in to go on.")
    request.state.user_session = user_session
    return user_session


CurrentSession = Annotated[UserSession, Depends(_require_session)]


async def _require_csrf_token(
    user_session: CurrentSession, csrf: Annotated[str, Form()] = ""
) -> UserSession:
    if not secrets.compare_digest(csrf.encode(), user_session.csrf.encode()):
        raise HTTPException(HTTPStatus.FORBIDDEN, "This form is not from your login. Reload it.")
    return user_session


CsrfCheckedSession = Annotated[UserSession, Depends(_require_csrf_token)]


async def _require_admin(user_session: CurrentSession) -> UserSession:
    if not user_session.user.is_admin:
        raise HTTPException(HTTPStatus.FORBIDDEN, "Only an admin may do this.")
    return user_session


AdminViewSession = Annotated[UserSession, Depends(_require_admin)]
"""For a GET request, which has no CSRF token."""


async def _require_admin_with_csrf_token(user_session: CsrfCheckedSession) -> UserSession:
    return await _require_admin(user_session)


AdminSession = Annotated[UserSession, Depends(_require_admin_with_csrf_token)]
