"""The page on which any user changes their own password."""

from fastapi import APIRouter, Request, Response

from plugin.auth import passwords
from plugin.core.errors import ApplicationError
from plugin.web.authorisation import CsrfCheckedSession, CurrentSession
from plugin.web.console.admin.forms import TextField, render_form_page, require_matching_passwords
from plugin.web.console.pages import redirect_to
from plugin.web.context import InstallationDependency, get_client_address

router = APIRouter(prefix="/account")


@router.get("")
def show_account(request: Request, _: CurrentSession) -> Response:
    """Return the account page."""
    return render_form_page(request, "account.html", None)


@router.post("")
def change_password(
    request: Request,
    installation: InstallationDependency,
    user_session: CsrfCheckedSession,
    current_password: TextField = "",
    password: TextField = "",
    repeated_password: TextField = "",
) -> Response:
    """Change the user's password to `password`."""
    address = get_client_address(request)
    try:
        require_matching_passwords(password, repeated_password)
        passwords.change_password(
            installation.database, user_session, current_password, password, address
        )
    except ApplicationError as error:
        return render_form_page(request, "account.html", error)
    return redirect_to("/account?done=password")
