"""What users and tokens share: one namespace, and the hashing of secrets."""

import hashlib
import re

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from plugin.core.errors import ApplicationError
from plugin.core.events import SERVICE
from plugin.database.tables import Token, User

NAME_PATTERN = re.compile(r"[\w.@-]{1,64}", re.ASCII)


def require_unused_name(session: Session, name: str) -> None:
    """Raise ApplicationError if `name` is invalid or in use.

    Users and tokens share one namespace, so that an audit event's actor is unambiguous.
    """
    if not NAME_PATTERN.fullmatch(name):
        raise ApplicationError("A name has 1 to 64 ASCII letters, digits, dots, hyphens and @.")
    if name.lower() == SERVICE.name:
        raise ApplicationError(f"{name} is the service's own name in the audit trail.")
    for table, description in ((User, "user"), (Token, "token")):
        if session.scalar(select(table.id).where(func.lower(table.name) == name.lower())):
            raise ApplicationError(f"There is already a {description} called {name}.")


def is_name_in_use(session: Session, name: str) -> bool:
    """Return whether the service, a user or a token has `name`."""
    try:
        require_unused_name(session, name)
    except ApplicationError:
        return True
    return False


def hash_secret(secret: str) -> str:
    """Return the SHA-256 of `secret` in hexadecimal. It is not suitable for passwords."""
    return hashlib.sha256(secret.encode()).hexdigest()
