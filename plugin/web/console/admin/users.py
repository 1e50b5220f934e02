"""The list of users, and the page of each. Paths hold IDs, because ".." is a valid name."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from plugin.auth import users
from plugin.core.errors import ApplicationError
from plugin.database.engine import Database
from plugin.database.tables import Role
from plugin.web.authorisation import AdminSession, AdminViewSession
from plugin.web.console.admin.forms import TextField, render_form_page, require_matching_passwords
from plugin.web.console.pages import redirect_to
from plugin.web.context import InstallationDependency, RowId

_AccessLevelField = Annotated[Literal["reviewer", "blind reviewer", "admin"], Form()]

router = APIRouter(prefix="/admin/users")


@router.get("")
def show_users(
    request: Request, installation: InstallationDependency, _: AdminViewSession
) -> Response:
    """Return the list of users, with the form that adds one."""
    return _render_users(request, installation.database)


@router.post("")
def add_user(
    request: Request,
    installation: InstallationDependency,
    user_session: AdminSession,
    name: TextField = "",
    full_name: TextField = "",
    access_level: _AccessLevelField = "reviewer",
    password: TextField = "",
    repeated_password: TextField = "",
) -> Response:
    """Add a user."""
    database, principal = installation.database, user_session.user.principal
    role, blind = _parse_access_level(access_level)
    try:
        require_matching_passwords(password, repeated_password)
        user = users.add_user(
            database, name.strip(), password, principal, full_name=full_name, role=role, blind=blind
        )
    except ApplicationError as error:
        return _render_users(
            request, database, error, name=name, full_name=full_name, access_level=access_level
        )
    return redirect_to(f"/admin/users?done=added-{user.id}")


@router.get("/{user_id}")
def show_user(
    request: Request, installation: InstallationDependency, _: AdminViewSession, user_id: RowId
) -> Response:
    """Return the page of one user."""
    return _render_user(request, installation.database, user_id)


@router.post("/{user_id}")
def update_user(
    request: Request,
    installation: InstallationDependency,
    user_session: AdminSession,
    user_id: RowId,
    access_level: _AccessLevelField,
    expected_access_level: Annotated[str | None, Form()] = None,
    full_name: TextField = "",
) -> Response:
    """Change a user. `expected_access_level` is the one that they had when the page was opened."""
    database = installation.database
    name = users.get_user_by_id(database, user_id).name
    role, blind = _parse_access_level(access_level)
    try:
        users.update_user(
            database,
            name,
            user_session.user.principal,
            full_name=full_name,
            role=role,
            blind=blind,
            expected_access_level=expected_access_level,
        )
    except ApplicationError as error:
        return _render_user(
            request, database, user_id, error, full_name=full_name, access_level=access_level
        )
    if user_id == user_session.user_id and role is not Role.ADMIN:
        return redirect_to("/")
    return redirect_to(f"/admin/users/{user_id}?done=saved")


@router.post("/{user_id}/password")
def set_password(
    request: Request,
    installation: InstallationDependency,
    user_session: AdminSession,
    user_id: RowId,
    password: TextField = "",
    repeated_password: TextField = "",
) -> Response:
    """Set a user's password, which also enables them."""
    database = installation.database
    user = users.get_user_by_id(database, user_id)
    try:
        require_matching_passwords(password, repeated_password)
        users.set_password(database, user.name, password, user_session.user.principal)
    except ApplicationError as error:
        return _render_user(request, database, user_id, error)
    return redirect_to(
        f"/admin/users/{user_id}?done={'password' if user.is_enabled else 'enabled'}"
    )


@router.post("/{user_id}/enable")
def enable_user(
    installation: InstallationDependency, user_session: AdminSession, user_id: RowId
) -> Response:
    """Enable a user of single sign-on."""
    name = users.get_user_by_id(installation.database, user_id).name
    users.enable_external_user(installation.database, name, user_session.user.principal)
    return redirect_to(f"/admin/users/{user_id}")


@router.post("/{user_id}/disable")
def disable_user(
    request: Request,
    installation: InstallationDependency,
    user_session: AdminSession,
    user_id: RowId,
) -> Response:
    """Disable a user, and end their sessions."""
    database = installation.database
    name = users.get_user_by_id(database, user_id).name
    try:
        users.set_password(database, name, None, user_session.user.principal)
    except ApplicationError as error:
        return _render_user(request, database, user_id, error)
    is_own_account = user_id == user_session.user_id
    return redirect_to("/login" if is_own_account else f"/admin/users/{user_id}?done=disabled")


def _parse_access_level(access_level: str) -> tuple[Role, bool]:
    """Return the role and the blind flag of a `User.access_level`."""
    return Role(access_level.removeprefix("blind ")), access_level.startswith("blind ")


def _render_users(
    request: Request, database: Database, error: Exception | None = None, **form: str
) -> Response:
    return render_form_page(
        request, "users.html", error, users=users.list_users(database), form=form
    )


def _render_user(
    request: Request, database: Database, user_id: int, error: Exception | None = None, **form: str
) -> Response:
    user = users.get_user_by_id(database, user_id)
    return render_form_page(request, "user.html", error, user=user, form=form)
