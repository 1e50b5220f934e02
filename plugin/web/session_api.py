"""The console's login as API routes, for the MONAI Label server's review page."""

from http import HTTPStatus

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from plugin.auth import passwords, sessions
from plugin.reports.wording import format_person_name
from plugin.review.annotator import Annotator
from plugin.web.authorisation import ForwardedSession, MonaiLabelToken
from plugin.web.context import InstallationDependency

router = APIRouter(prefix="/api/session")


class LoginRequest(BaseModel):
    """A user's credentials, and the browser's IP address for the limit on attempts."""

    name: str = Field(max_length=1000)
    password: str = Field(max_length=1000)
    address: str = Field(max_length=100)


@router.post("")
def create_session(
    installation: InstallationDependency, _: MonaiLabelToken, login: LoginRequest
) -> dict[str, str]:
    """Verify the password, and return the new session's secret."""
    try:
        secret = passwords.log_in(installation.database, login.name, login.password, login.address)
    except passwords.TooManyAttemptsError as error:
        raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, str(error)) from error
    except passwords.LoginError as error:
        raise HTTPException(HTTPStatus.UNAUTHORIZED, str(error)) from error
    return {"secret": secret}


@router.get("")
async def get_session(user_session: ForwardedSession) -> dict[str, str | bool]:
    """Return the session's user, their permissions, and its CSRF token."""
    user = user_session.user
    return {
        "name": user.name,
        "full_name": format_person_name(user.full_name),
        "role": user.role,
        "blind": user.blind,
        "can_train": Annotator.from_user(user).can_train,
        "csrf": user_session.csrf,
    }


@router.delete("", status_code=HTTPStatus.NO_CONTENT)
def end_session(installation: InstallationDependency, user_session: ForwardedSession) -> None:
    """End the session, and release its user's leases."""
    sessions.end_session(installation.database, user_session)
