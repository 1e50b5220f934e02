"""API tokens. Only their hashes are stored."""

import secrets

from sqlalchemy import select

from plugin.auth.names import NAME_PATTERN, hash_secret, require_unused_name
from plugin.core.errors import ApplicationError
from plugin.core.events import EventType, Principal
from plugin.database.audit_chain import record_event
from plugin.database.engine import Database
from plugin.database.tables import Token, TokenScope

MONAI_LABEL_TOKEN_NAME = "monai-label-training"
"""The token of `antrum label`, which alone may log users in through the API."""


def create_token(database: Database, name: str, scope: TokenScope, principal: Principal) -> str:
    """Create a token, and return its secret, which cannot be retrieved later."""
    secret = f"antrum_{secrets.token_urlsafe(32)}"
    with database.begin_write() as session:
        require_unused_name(session, name)
        session.add(Token(name=name, sha256=hash_secret(secret), scope=scope))
        record_event(session, EventType.TOKEN_CREATED, principal=principal, name=name, scope=scope)
    return secret


def revoke_token(database: Database, name: str, principal: Principal) -> None:
    """Delete the token called `name`."""
    with database.begin_write() as session:
        query = select(Token).where(Token.name == name)
        token = session.scalar(query) if NAME_PATTERN.fullmatch(name) else None
        if token is None:
            raise ApplicationError(f"There is no token called {name}.")
        session.delete(token)
        record_event(session, EventType.TOKEN_REVOKED, principal=principal, name=name)


def find_token(database: Database, secret: str) -> Token | None:
    """Return the token with this secret, or None."""
    with database.begin_read() as session:
        return session.scalar(select(Token).where(Token.sha256 == hash_secret(secret)))


def list_tokens(database: Database) -> list[Token]:
    """Return all tokens, ordered by name."""
    with database.begin_read() as session:
        return list(session.scalars(select(Token).order_by(Token.name)))
