"""Password authentication: hashing, verification and the limits on login attempts."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from plugin.auth.names import NAME_PATTERN, hash_secret
from plugin.auth.sessions import create_session, end_other_sessions
from plugin.core.errors import ApplicationError
from plugin.core.events import EventType
from plugin.database.audit_chain import record_event
from plugin.database.engine import Database
from plugin.database.tables import LoginAttempt, User, UserSession, get_utc_now

MIN_PASSWORD_LENGTH = 12
MAX_PASSWORD_LENGTH = 256
MAX_ATTEMPTS_PER_NAME = 5
MAX_ATTEMPTS_PER_ADDRESS = 20
ATTEMPT_WINDOW = timedelta(minutes=5)

_hasher = PasswordHasher()
_verification_slots = threading.Semaphore(2)  # each verification allocates 64 MB


class LoginError(ApplicationError):
    """A login attempt has failed."""


class TooManyAttemptsError(LoginError):
    """The name or the client address has reached its limit of failed attempts."""


def hash_password(password: str) -> str:
    """Return the Argon2 hash of a new password, after validating its length."""
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise ApplicationError(
            f"A password has {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters."
        )
    return _hasher.hash(password)


def log_in(database: Database, name: str, password: str, address: str) -> str:
    """Verify the password, create a session, and return the secret for its cookie."""
    error_message = "The name or the password is wrong."
    with _authenticate(database, name, password, address, error_message) as (session, user):
        return create_session(session, user, address, get_utc_now())


def change_password(
    database: Database, user_session: UserSession, password: str, new_password: str, address: str
) -> None:
    """Replace the `password` of the session's user, and end their other sessions.

    A wrong `password` counts as a failed login.
    """
    password_hash = hash_password(new_password)
    name, error_message = user_session.user.name, "The current password is wrong."
    with _authenticate(database, name, password, address, error_message) as (session, user):
        user.password_hash = password_hash
        end_other_sessions(session, user_session)
        record_event(session, EventType.PASSWORD_SET, principal=user.principal, name=user.name)


def clear_attempts(session: Session, name: str) -> None:
    """Delete the failed attempts under `name`, which lifts its lockout."""
    session.execute(delete(LoginAttempt).where(LoginAttempt.name_sha256 == hash_secret(name)))


@contextmanager
def _authenticate(
    database: Database, name: str, password: str, address: str, error_message: str
) -> Iterator[tuple[Session, User]]:
    """Yield a write transaction and the user whose `password` this is, or raise LoginError."""
    name = name.strip().lower()
    # The attempt is counted before it is verified, or concurrent attempts would exceed the limit.
    with database.begin_write() as session:
        _count_attempt(session, name, address)
        query = select(User).where(User.name == name)
        user = session.scalar(query) if NAME_PATTERN.fullmatch(name) else None
    verified_hash = user.password_hash if user and not user.external_id else None
    is_valid = _verify_password(verified_hash, password)
    with database.begin_write() as session:
        # Verification runs outside a transaction, so the password may have changed meanwhile.
        if is_valid and (user := session.scalars(query).one()).password_hash == verified_hash:
            clear_attempts(session, name)
            yield session, user
            return
        record_event(session, EventType.LOGIN_FAILED, name=user and name, address=address)
    raise LoginError(error_message)


def _count_attempt(session: Session, name: str, address: str) -> None:
    """Store an attempt, or raise at a limit. The database shares the count between services."""
    # The upper bound expires attempts from before a backward clock step. It is not `now`, because
    # another service's clock may be slightly ahead.
    now = get_utc_now()
    is_in_window = LoginAttempt.created_at.between(now - ATTEMPT_WINDOW, now + ATTEMPT_WINDOW)
    session.execute(delete(LoginAttempt).where(~is_in_window))
    attempts = session.scalars(select(LoginAttempt)).all()
    name_sha256 = hash_secret(name)
    if (
        sum(attempt.name_sha256 == name_sha256 for attempt in attempts) >= MAX_ATTEMPTS_PER_NAME
        or sum(attempt.address == address for attempt in attempts) >= MAX_ATTEMPTS_PER_ADDRESS
    ):
        raise TooManyAttemptsError(
            f"Too many failed attempts. Try again in {ATTEMPT_WINDOW.seconds // 60} minutes."
        )
    session.add(LoginAttempt(name_sha256=name_sha256, address=address))


def _verify_password(password_hash: str | None, password: str) -> bool:
    """Return whether `password` matches. It takes equally long if `password_hash` is None."""
    with _verification_slots:
        try:
            return _hasher.verify(password_hash or _get_dummy_hash(), password)
        except VerificationError:
            return False


@cache
def _get_dummy_hash() -> str:
    return _hasher.hash(secrets.token_urlsafe(32))
