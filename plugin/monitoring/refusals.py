"""Listing the associations, presentation contexts and objects that were recently refused."""

import json
from bisect import bisect_left
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import func, select, text
from sqlalchemy.orm import Session

from dicom_listener.negotiation import RefusedContext
from plugin.core.events import EventType
from plugin.database.tables import AuditEvent, ChainHead, get_utc_now
from plugin.database.tables.audit_log import REFUSAL_CONDITION
from plugin.monitoring.refused_contexts import describe_contexts

LISTING_DAYS = 7
MAX_REFUSALS_PER_TYPE = 10

_SUBJECTS = {
    EventType.CALLER_REFUSED: "connection",
    EventType.OBJECT_REFUSED: "object",
    EventType.CONTEXTS_REFUSED: "presentation contexts",
}


@dataclass(frozen=True)
class Refusal:
    """The audit events with one type, sender, address and reason."""

    subject: str
    """What was refused, such as "connection"."""
    calling_ae_title: str
    address: str
    reason: str
    event_count: int
    last_refused_at: datetime


@dataclass(frozen=True)
class RefusalList:
    """The latest refusals, newest first, and the number before the limit was applied."""

    refusals: list[Refusal]
    total_count: int


def list_refusals(session: Session) -> RefusalList:
    """Return the refusals of the last LISTING_DAYS days.

    Each type has its own limit, so that a port scan cannot hide a refused object.
    """
    cutoff = (get_utc_now() - timedelta(LISTING_DAYS)).isoformat()
    last_at = func.max(AuditEvent.at)
    query = (
        select(AuditEvent.actor, AuditEvent.details, func.count(), last_at, func.count().over())
        .where(AuditEvent.id >= _find_first_event_id(session, cutoff), AuditEvent.at >= cutoff)
        .group_by(AuditEvent.actor, AuditEvent.details)
        .order_by(last_at.desc())
        .limit(MAX_REFUSALS_PER_TYPE)
    )
    refusals, counts_by_type = [], {}
    for event_type, subject in _SUBJECTS.items():
        rows = session.execute(
            query.where(text(REFUSAL_CONDITION), AuditEvent.event_type == event_type)
        )
        for actor, encoded_details, event_count, refused_at, group_count in rows:
            counts_by_type[event_type] = group_count
            details = json.loads(encoded_details)
            reason = (
                describe_contexts([RefusedContext(*context) for context in details["contexts"]])
                if event_type is EventType.CONTEXTS_REFUSED
                else details["reason"]
            )
            timestamp = datetime.fromisoformat(refused_at)
            refusals.append(
                Refusal(subject, actor, details["address"], reason, event_count, timestamp)
            )
    refusals.sort(key=lambda refusal: refusal.last_refused_at, reverse=True)
    return RefusalList(refusals, sum(counts_by_type.values()))


def _find_first_event_id(session: Session, timestamp: str) -> int:
    """Return the ID of the first event since `timestamp`, by bisection: `at` has no index."""

    def get_timestamp(event_id: int) -> str:
        return session.scalar(select(AuditEvent.at).filter_by(id=event_id)) or ""

    event_ids = range(session.scalars(select(ChainHead.length)).one() + 1)
    return bisect_left(event_ids, timestamp, key=get_timestamp)
