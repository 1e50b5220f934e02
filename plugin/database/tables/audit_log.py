"""The tables of the audit log."""

from sqlalchemy import Index, text
from sqlalchemy.orm import Mapped, mapped_column

from plugin.database.tables.base import Base

REFUSAL_CONDITION = "kind IN ('caller_refused', 'contexts_refused', 'object_refused')"
"""The predicate of a partial index. A query must repeat it literally."""


class AuditEvent(Base):
    """An append-only audit event. Its columns store exactly the text that is hashed."""

    __tablename__ = "events"
    __table_args__ = (
        Index(
            "ix_events_refusals",
            "id",
            sqlite_where=text(REFUSAL_CONDITION),
            postgresql_where=text(REFUSAL_CONDITION),
        ),
    )

    at: Mapped[str]
    event_type: Mapped[str] = mapped_column("kind")
    actor: Mapped[str]
    study_id: Mapped[int | None] = mapped_column(index=True)
    details: Mapped[str]
    hash: Mapped[str]


class ChainHead(Base):
    """The single row with the audit chain's length and last hash. Every write locks it first."""

    __tablename__ = "chain"

    length: Mapped[int]
    hash: Mapped[str]


class EventIdentifiers(Base):
    """The patient identifiers of the event with the same ID.

    The event holds only a salted hash of them, so deleting this row leaves the chain intact.
    """

    __tablename__ = "event_identifiers"

    salt: Mapped[str]
    details: Mapped[str]


class AuditCursor(Base):
    """The single row with the last event that the audit record repository has received."""

    __tablename__ = "audit_cursor"

    event_id: Mapped[int]
    error_message: Mapped[str] = mapped_column(default="")
    """Of the last attempt, or "" if that succeeded."""
