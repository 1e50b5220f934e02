"""Users of single sign-on. The provider decides their names and roles, at each login."""

import itertools
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.auth.names import is_name_in_use
from plugin.auth.passwords import LoginError
from plugin.auth.sessions import create_session, end_all_sessions
from plugin.auth.users import MAX_FULL_NAME_LENGTH, NO_PASSWORD_HASH, apply_changes
from plugin.core.events import SERVICE, EventType
from plugin.core.oidc_settings import OidcConfig
from plugin.database.audit_chain import record_event
from plugin.database.engine import Database
from plugin.database.tables import Role, User, get_utc_now

type Claims = Mapping[str, Any]

_MAX_NAME_LENGTH = 56  # leaves room for a suffix


def log_in_with_claims(database: Database, config: OidcConfig, claims: Claims, address: str) -> str:
    """Create or update the user of verified `claims`, and return a new session's secret.

    Raises LoginError, after recording it, if the user is disabled or in none of the groups.
    """
    external_id, access = f"{config.issuer} {claims['sub']}", _find_access(config, claims)
    with database.begin_write() as session:
        user = session.scalar(select(User).filter_by(external_id=external_id))
        if access and (user is None or user.is_enabled):
            user = user or _add_user(session, external_id, claims, *access)
            role, blind = access
            values = {
                "full_name": _get_full_name(claims) or user.name,
                "role": role,
                "blind": blind,
            }
            apply_changes(session, user, values, SERVICE)
            return create_session(session, user, address, _get_authentication_time(claims))
        if user:
            end_all_sessions(session, user)
        record_event(session, EventType.LOGIN_FAILED, name=user and user.name, address=address)
    if access:
        raise LoginError("Your account is disabled in Antrum. Ask an administrator.")
    raise LoginError(
        f"You are in none of the groups that may use Antrum, by the claim {config.groups_claim!r}. "
        "Ask an administrator."
    )


def _find_access(config: OidcConfig, claims: Claims) -> tuple[Role, bool] | None:
    """Return the role and the blind flag, or None. Blinding takes precedence, being the safer."""
    value = claims.get(config.groups_claim) or []
    groups = set(map(str, value)) if isinstance(value, list) else {str(value)}
    choices = (
        (config.blind_groups, Role.REVIEWER, True),
        (config.admin_groups, Role.ADMIN, False),
        (config.reviewer_groups, Role.REVIEWER, False),
    )
    return next(((role, blind) for names, role, blind in choices if names & groups), None)


def _add_user(session: Session, external_id: str, claims: Claims, role: Role, blind: bool) -> User:
    """Add a user under an unused name. An existing one is never taken over, whatever its name."""
    preferred_name = str(claims.get("preferred_username") or claims.get("email") or claims["sub"])
    stem = re.sub(r"[^\w.@-]", "-", preferred_name.lower(), flags=re.ASCII)[:_MAX_NAME_LENGTH]
    candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    name = next(each for each in candidates if not is_name_in_use(session, each))
    user = User(
        name=name,
        full_name=_get_full_name(claims) or name,
        role=role,
        blind=blind,
        password_hash=NO_PASSWORD_HASH,
        external_id=external_id,
    )
    session.add(user)
    session.flush()
    record_event(
        session, EventType.USER_ADDED, name=name, role=role, blind=blind, subject=external_id
    )
    return user


def _get_full_name(claims: Claims) -> str:
    """Return the name as a DICOM person name, or ""."""
    keys = ("family_name", "given_name") if claims.get("family_name") else ("name",)
    texts = ("".join(filter(str.isprintable, str(claims.get(key) or ""))) for key in keys)
    components = (" ".join(re.sub(r"[\\=^]", " ", text).split()) for text in texts)
    return "^".join(components).rstrip("^")[:MAX_FULL_NAME_LENGTH]


def _get_authentication_time(claims: Claims) -> datetime | None:
    seconds = claims.get("auth_time")
    return min(datetime.fromtimestamp(seconds, UTC), get_utc_now()) if seconds else None
