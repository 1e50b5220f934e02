"""Named users. There is none until an administrator adds one."""

from collections.abc import Mapping

from sqlalchemy import ColumnElement, and_, select
from sqlalchemy.orm import Session

from plugin.auth.names import require_unused_name
from plugin.auth.passwords import clear_attempts, hash_password
from plugin.auth.sessions import end_all_sessions
from plugin.core.errors import ApplicationError, ConflictError, NotFoundError
from plugin.core.events import EventType, Principal, PrincipalType
from plugin.database.audit_chain import record_event
from plugin.database.engine import Database
from plugin.database.tables import Role, User

MAX_FULL_NAME_LENGTH = 63
NO_PASSWORD_HASH = "!"
"""Marks a user of single sign-on as enabled. No password matches it."""


def add_user(
    database: Database,
    name: str,
    password: str,
    principal: Principal,
    *,
    full_name: str = "",
    role: Role | None = None,
    blind: bool = False,
) -> User:
    """Create and return a user under the lower-case `name`. `full_name` defaults to `name`.

    `role` defaults to admin for the installation's first user unless `blind`, and else to reviewer.
    """
    name = name.lower()
    password_hash = hash_password(password)
    with database.begin_write() as session:
        require_unused_name(session, name)
        role = role or (Role.REVIEWER if blind or _has_matching_user(session) else Role.ADMIN)
        _validate_access(role, blind)
        user = User(
            name=name,
            full_name=_normalise_full_name(full_name, name),
            role=role,
            blind=blind,
            password_hash=password_hash,
        )
        session.add(user)
        record_event(
            session, EventType.USER_ADDED, principal=principal, name=name, role=role, blind=blind
        )
    return user


def update_user(
    database: Database,
    name: str,
    principal: Principal,
    *,
    full_name: str | None = None,
    role: Role | None = None,
    blind: bool | None = None,
    expected_access_level: str | None = None,
) -> User:
    """Change the attributes that are not None, and return the user.

    A change of `blind` ends the user's sessions, or a review from a page that is already open would
    be recorded under the wrong blinding. Raises ConflictError if `expected_access_level` is given
    and is not the user's.
    """
    with database.begin_write() as session:
        user = _get_user(session, name)
        if expected_access_level not in (None, user.access_level):
            raise ConflictError(
                f"The role of {user.name} has been changed to {user.access_level} since this page "
                "was opened. Save again to overwrite that."
            )
        if full_name is not None:
            full_name = _normalise_full_name(full_name, user.name)
        _require_local_user(user)
        _validate_access(role or user.role, user.blind if blind is None else blind)
        if role not in (None, user.role):
            _require_other_admin(session, user, principal)
        apply_changes(
            session, user, {"full_name": full_name, "role": role, "blind": blind}, principal
        )
    return user


def apply_changes(
    session: Session, user: User, values: Mapping[str, object], principal: Principal
) -> None:
    """Set and audit those attributes in `values` that are not None, and differ from the user's."""
    changes = {
        name: value for name, value in values.items() if value not in (None, getattr(user, name))
    }
    if not changes:
        return
    if "blind" in changes:
        end_all_sessions(session, user)
    details = dict(changes)
    for attribute, value in changes.items():
        details[f"previous_{attribute}"] = getattr(user, attribute)
        setattr(user, attribute, value)
    record_event(session, EventType.USER_CHANGED, principal=principal, name=user.name, **details)


def enable_external_user(database: Database, name: str, principal: Principal) -> None:
    """Let a disabled user of single sign-on log in again."""
    with database.begin_write() as session:
        user = _get_user(session, name)
        if not user.external_id:
            raise ApplicationError(f"{user.name} is a local user, whom a new password enables.")
        if not user.is_enabled:
            user.password_hash = NO_PASSWORD_HASH
            record_event(session, EventType.USER_ENABLED, principal=principal, name=user.name)


def set_password(database: Database, name: str, password: str | None, principal: Principal) -> None:
    """Set the password, end the user's sessions, and lift a lockout.

    None disables the user, and any other `password` enables them.
    """
    password_hash = None if password is None else hash_password(password)
    with database.begin_write() as session:
        user = _get_user(session, name)
        if password_hash is None:
            _require_other_admin(session, user, principal)
        else:
            _require_local_user(user)
        if password_hash and not user.is_enabled:
            record_event(session, EventType.USER_ENABLED, principal=principal, name=user.name)
        user.password_hash = password_hash
        end_all_sessions(session, user)
        clear_attempts(session, user.name)
        record_event(
            session,
            EventType.PASSWORD_SET if password_hash else EventType.USER_DISABLED,
            principal=principal,
            name=user.name,
        )


def list_users(database: Database) -> list[User]:
    """Return all users, disabled ones included, ordered by name."""
    with database.begin_read() as session:
        return list(session.scalars(select(User).order_by(User.name)))


def get_user_by_id(database: Database, user_id: int) -> User:
    """Return the user with `user_id`, or raise NotFoundError."""
    with database.begin_read() as session:
        if user := session.get(User, user_id):
            return user
    raise NotFoundError(f"There is no user number {user_id}.")


def has_users(database: Database) -> bool:
    """Return whether any user has been added."""
    with database.begin_read() as session:
        return _has_matching_user(session)


def _has_matching_user(session: Session, *conditions: ColumnElement[bool]) -> bool:
    return session.scalar(select(User.id).where(*conditions).limit(1)) is not None


def _get_user(session: Session, name: str) -> User:
    user = session.scalar(select(User).where(User.name == name.lower()))
    if user is None:
        raise ApplicationError(f"There is no user called {name}.")
    return user


def _normalise_full_name(full_name: str, default: str) -> str:
    """Return `full_name` with single spaces, if it is valid as a DICOM person name."""
    full_name = " ".join(full_name.split()) or default
    if (
        len(full_name) > MAX_FULL_NAME_LENGTH
        or not full_name.isprintable()
        or set(full_name) & set("\\=")
    ):
        raise ApplicationError(
            f"A full name has at most {MAX_FULL_NAME_LENGTH} characters, and no backslash or "
            "equals sign."
        )
    return full_name


def _require_local_user(user: User) -> None:
    if user.external_id:
        raise ApplicationError(
            f"{user.name} uses single sign-on, so the provider keeps their name, role and password."
        )


def _validate_access(role: Role, blind: bool) -> None:
    if blind and role is Role.ADMIN:
        raise ApplicationError("An admin sees the model's answers, and so cannot be blind.")


def _require_other_admin(session: Session, user: User, principal: Principal) -> None:
    """Raise ApplicationError if a console user would remove the last enabled admin, `user`.

    A shell account may do so, because it can also add another.
    """
    if principal.principal_type is not PrincipalType.USER:
        return
    is_enabled_admin = and_(User.role == Role.ADMIN, User.password_hash.is_not(None))
    is_admin = user.role is Role.ADMIN and user.is_enabled
    if is_admin and not _has_matching_user(session, is_enabled_admin, User.id != user.id):
        raise ApplicationError(
            f"{user.name} is the last enabled admin. Make another user an admin first."
        )
