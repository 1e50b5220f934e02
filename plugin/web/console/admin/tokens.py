"""The page that lists, creates and revokes API tokens."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from plugin.auth import tokens
from plugin.core.errors import ApplicationError
from plugin.database.engine import Database
from plugin.database.tables import TokenScope
from plugin.web.authorisation import AdminSession, AdminViewSession
from plugin.web.console.admin.forms import TextField, render_form_page
from plugin.web.console.pages import redirect_to
from plugin.web.context import InstallationDependency

router = APIRouter(prefix="/admin/tokens")


@router.get("")
def show_tokens(
    request: Request, installation: InstallationDependency, _: AdminViewSession
) -> Response:
    """Return the list of tokens, with the form that creates one."""
    return _render_tokens(request, installation.database)


@router.post("")
def create_token(
    request: Request,
    installation: InstallationDependency,
    user_session: AdminSession,
    name: TextField = "",
    scope: Annotated[TokenScope, Form()] = TokenScope.SEND,
) -> Response:
    """Create a token. Its secret is in this response only, so there is no redirect."""
    database, name = installation.database, name.strip()
    try:
        if name.lower() == tokens.MONAI_LABEL_TOKEN_NAME:
            raise ApplicationError(f"The name {name} is reserved for `antrum label`.")
        secret = tokens.create_token(database, name, scope, user_session.user.principal)
    except ApplicationError as error:
        return _render_tokens(request, database, error, name=name, scope=scope)
    return _render_tokens(request, database, new_token=(name, secret))


@router.post("/revoke")
def revoke_token(
    request: Request,
    installation: InstallationDependency,
    user_session: AdminSession,
    name: TextField = "",
) -> Response:
    """Revoke the token called `name`."""
    try:
        tokens.revoke_token(installation.database, name, user_session.user.principal)
    except ApplicationError as error:
        return _render_tokens(request, installation.database, error)
    return redirect_to("/admin/tokens?done=revoked")


def _render_tokens(
    request: Request,
    database: Database,
    error: Exception | None = None,
    new_token: tuple[str, str] | None = None,
    **form: str,
) -> Response:
    """Return the page. `new_token` is the name and the secret of a token to show."""
    return render_form_page(
        request,
        "tokens.html",
        error,
        tokens=tokens.list_tokens(database),
        monai_label_token_name=tokens.MONAI_LABEL_TOKEN_NAME,
        new_token=new_token,
        form=form,
    )
