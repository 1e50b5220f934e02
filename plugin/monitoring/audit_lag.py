"""How far the forwarding of the audit log is behind."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.settings import Settings
from plugin.database.tables import AuditCursor, AuditEvent, ChainHead, get_utc_now

_LAG_THRESHOLD = timedelta(minutes=1)


@dataclass(frozen=True)
class AuditLag:
    """The events that the audit record repository has not received yet."""

    event_count: int
    oldest_event_at: datetime | None
    error_message: str
    """Of the last attempt, or "" if that succeeded."""

    @property
    def is_overdue(self) -> bool:
        return bool(self.oldest_event_at and get_utc_now() - self.oldest_event_at > _LAG_THRESHOLD)


def read_audit_lag(settings: Settings, session: Session) -> AuditLag | None:
    """Return the lag, or None if forwarding is not configured."""
    if settings.atna is None:
        return None
    cursor = session.scalar(select(AuditCursor)) or AuditCursor(event_id=0, error_message="")
    oldest_at = session.scalar(select(AuditEvent.at).filter_by(id=cursor.event_id + 1))
    return AuditLag(
        event_count=session.scalars(select(ChainHead.length)).one() - cursor.event_id,
        oldest_event_at=datetime.fromisoformat(oldest_at) if oldest_at else None,
        error_message=cursor.error_message,
    )
