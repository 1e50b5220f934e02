"""Users, their sessions, and API tokens."""

from datetime import datetime
from enum import StrEnum

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column, relationship

from plugin.core.events import Principal, PrincipalType
from plugin.database.tables.base import Base, get_utc_now


class Role(StrEnum):
    """A console user's level of access."""

    REVIEWER = "reviewer"
    ADMIN = "admin"


class User(Base):
    """A console account."""

    __tablename__ = "users"

    name: Mapped[str] = mapped_column(unique=True)
    full_name: Mapped[str]
    role: Mapped[Role]
    blind: Mapped[bool]
    """Whether the model's predictions are always hidden from this user."""
    password_hash: Mapped[str | None]
    """None once disabled. The row is kept, so that the name cannot be reused."""
    external_id: Mapped[str | None] = mapped_column(index=True)
    """For single sign-on, the issuer and the subject. Such a user has no valid password hash."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)

    @property
    def is_enabled(self) -> bool:
        return self.password_hash is not None

    @property
    def is_admin(self) -> bool:
        """False for a blind admin from 0.1.0, because an admin's pages show predictions."""
        return self.role is Role.ADMIN and not self.blind

    @property
    def access_level(self) -> str:
        """The role with the blind flag, such as "blind reviewer"."""
        return f"blind {self.role}" if self.blind else self.role.value

    @property
    def principal(self) -> Principal:
        return Principal(PrincipalType.USER, self.name)


class UserSession(Base):
    """A console login, identified by the SHA-256 of its secret."""

    __tablename__ = "logins"

    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    sha256: Mapped[str] = mapped_column(unique=True)
    csrf: Mapped[str]
    authenticated_at: Mapped[datetime | None]
    """When the user last gave their credentials. None if that is unknown."""
    active_at: Mapped[datetime | None]
    """The time of the user's last action, to within a fraction of the idle timeout."""
    expires_at: Mapped[datetime]

    user: Mapped[User] = relationship(lazy="joined")


class LoginAttempt(Base):
    """A login attempt that has not succeeded, counted for rate limiting."""

    __tablename__ = "login_attempts"

    name_sha256: Mapped[str]
    """Hashed, because people type passwords into the wrong field."""
    address: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class TokenScope(StrEnum):
    """An API token's permissions. Each scope includes the preceding ones."""

    SEND = "send"
    READ = "read"
    LABEL = "label"

    def includes_scope(self, required: TokenScope) -> bool:
        """Return whether this scope includes `required`."""
        return list(TokenScope).index(self) >= list(TokenScope).index(required)


class Token(Base):
    """An API token, identified by the SHA-256 of its secret."""

    __tablename__ = "tokens"

    name: Mapped[str] = mapped_column(unique=True)
    sha256: Mapped[str] = mapped_column(unique=True)
    scope: Mapped[TokenScope]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)

    @property
    def principal(self) -> Principal:
        return Principal(PrincipalType.TOKEN, self.name)
