"""Creating, finding and ending user sessions, independently of how a user is authenticated."""

import secrets
from datetime import datetime, timedelta

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from plugin.auth.names import hash_secret
from plugin.core.events import EventType
from plugin.database.audit_chain import record_event
from plugin.database.engine import Database
from plugin.database.tables import Lease, User, UserSession, get_utc_now
from plugin.storage.installation import Installation

SESSION_LIFETIME = timedelta(hours=10)

_ACTIVITY_RESOLUTION = 0.05  # of the idle timeout, so that few requests write to the database


def create_session(
    session: Session, user: User, address: str, authenticated_at: datetime | None
) -> str:
    """Create a session for an authenticated `user`, and return the secret for its cookie.

    `session` is the write transaction in which the caller has confirmed that the user may log in.
    Expired sessions of all users are deleted.
    """
    secret = secrets.token_urlsafe(32)
    session.execute(delete(UserSession).where(UserSession.expires_at < get_utc_now()))
    session.add(
        UserSession(
            user_id=user.id,
            sha256=hash_secret(secret),
            csrf=secrets.token_urlsafe(32),
            authenticated_at=authenticated_at,
            active_at=get_utc_now(),
            expires_at=get_utc_now() + SESSION_LIFETIME,
        )
    )
    record_event(session, EventType.LOGGED_IN, principal=user.principal, address=address)
    return secret


def find_session(
    installation: Installation, secret: str, *, is_activity: bool = False
) -> UserSession | None:
    """Return the session whose cookie holds `secret`, or None if it has expired or been idle.

    `is_activity` restarts its idle time. A request that a page makes by itself is no activity.
    """
    now, database = get_utc_now(), installation.database
    query = select(UserSession).filter_by(sha256=hash_secret(secret))
    with database.begin_read() as session:
        user_session = session.scalar(query.where(UserSession.expires_at > now))
    if user_session is None or installation.settings.web.idle_minutes is None:
        return user_session
    idle_timeout = timedelta(minutes=installation.settings.web.idle_minutes)
    if user_session.active_at is None or now - user_session.active_at > idle_timeout:
        return None
    if is_activity and now - user_session.active_at > _ACTIVITY_RESOLUTION * idle_timeout:
        with database.begin_write() as session:
            session.execute(
                update(UserSession).filter_by(sha256=user_session.sha256).values(active_at=now)
            )
    return user_session


def is_fresh_for_signing(installation: Installation, user_session: UserSession) -> bool:
    """Return whether the user gave their credentials within `signing_login_minutes`, if set."""
    minutes = installation.settings.web.signing_login_minutes
    if minutes is None:
        return True
    if user_session.authenticated_at is None:
        return False
    return get_utc_now() - user_session.authenticated_at <= timedelta(minutes=minutes)


def end_session(database: Database, user_session: UserSession) -> None:
    """Delete `user_session`, release its user's leases, and record the logout."""
    with database.begin_write() as session:
        session.execute(delete(UserSession).where(UserSession.id == user_session.id))
        release_leases(session, user_session.user.name)
        record_event(session, EventType.LOGGED_OUT, principal=user_session.user.principal)


def end_all_sessions(session: Session, user: User) -> None:
    """Delete every session of `user`, and release their leases."""
    session.execute(delete(UserSession).where(UserSession.user_id == user.id))
    release_leases(session, user.name)


def end_other_sessions(session: Session, user_session: UserSession) -> None:
    """Delete every session of the same user, except `user_session`."""
    session.execute(
        delete(UserSession).where(
            UserSession.user_id == user_session.user_id, UserSession.id != user_session.id
        )
    )


def release_leases(session: Session, holder_name: str) -> None:
    """Delete the leases of `holder_name`. Their skips are kept."""
    session.execute(delete(Lease).filter_by(holder=holder_name, skipped=False))
