"""The pending work, for the status page and the metrics."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from plugin.database.outbox_queries import DELIVERIES_WITH_STUDY, IS_HELD
from plugin.database.tables import (
    Delivery,
    DeliveryState,
    IdentityConflict,
    Image,
    ImageState,
    Study,
    Task,
)
from plugin.registry import get_active_hash
from plugin.storage.installation import Installation

_IS_UNDELIVERED = Delivery.state.in_((DeliveryState.PENDING, DeliveryState.STORED))
_IS_FAILING = (Delivery.failure_count > 0) & ~IS_HELD


@dataclass(frozen=True)
class OutboxSummary:
    """The undelivered result objects of one destination.

    Objects that a hold blocks say nothing about the destination, and only the first two counts
    include them.
    """

    destination: str
    object_count: int = 0
    held_count: int = 0
    failing_count: int = 0
    """How many have failed at least once."""
    oldest_queued_at: datetime | None = None
    last_attempt_at: datetime | None = None
    """Of the failing objects."""
    next_attempt_at: datetime | None = None
    """Of the failing objects."""

    @property
    def waiting_count(self) -> int:
        return self.object_count - self.held_count


@dataclass(frozen=True)
class RetryProgress:
    """The numbers of objects that had failed, and have been tried again since a given time."""

    stored_count: int
    failed_count: int


@dataclass(frozen=True)
class Backlog:
    """The pending work of an installation."""

    image_count: int
    """Images that wait for the active model; 0 if no model is active."""
    oldest_image_at: datetime | None
    earliest_due_at: datetime | None
    """The earliest time at which a study that is not held is due to be concluded."""
    hold_count: int
    task_count: int
    free_bytes: int
    outboxes: list[OutboxSummary]


def read_backlog(installation: Installation, session: Session) -> Backlog:
    """Return the backlog, with an outbox for each destination that is configured or has objects."""
    image_query = select(func.count(), func.min(Image.received_at)).where(
        Image.state == ImageState.WAITING
    )
    image_count, oldest_image_at = (
        session.execute(image_query).one() if get_active_hash(session) else (0, None)
    )
    outbox_query = DELIVERIES_WITH_STUDY.with_only_columns(
        Delivery.destination,
        func.count(),
        func.count().filter(IS_HELD),
        func.count().filter(_IS_FAILING),
        func.min(Delivery.created_at).filter(~IS_HELD),
        func.max(Delivery.attempted_at).filter(_IS_FAILING),
        func.min(Delivery.due_at).filter(_IS_FAILING, Delivery.after_id.is_(None)),
    ).where(_IS_UNDELIVERED)
    outboxes = {each.key: OutboxSummary(each.key) for each in installation.settings.destinations}
    for row in session.execute(outbox_query.group_by(Delivery.destination)):
        outboxes[row.destination] = OutboxSummary(*row)
    due_query = select(func.min(Study.due_at)).where(Study.due_at.is_not(None), ~Study.held)
    hold_query = select(func.count()).where(IdentityConflict.resolution.is_(None))
    task_query = select(func.count()).where(Task.closed_at.is_(None))
    return Backlog(
        image_count=image_count,
        oldest_image_at=oldest_image_at,
        earliest_due_at=session.scalar(due_query),
        hold_count=session.scalars(hold_query).one(),
        task_count=session.scalars(task_query).one(),
        free_bytes=installation.spool.get_free_bytes(),
        outboxes=list(outboxes.values()),
    )


def list_failed_deliveries(session: Session, limit: int) -> list[Delivery]:
    """Return the oldest `limit` unfinished deliveries that have failed, and are not held."""
    query = DELIVERIES_WITH_STUDY.where(_IS_UNDELIVERED, _IS_FAILING)
    return list(session.scalars(query.order_by(Delivery.id).limit(limit)))


def read_retry_progress(session: Session, destination: str, since: datetime) -> RetryProgress:
    """Return the outcomes of the repeated attempts at `destination` from the time `since`."""
    is_stored = Delivery.state.in_((DeliveryState.STORED, DeliveryState.DELIVERED))
    query = select(
        func.count().filter(is_stored), func.count().filter(Delivery.state == DeliveryState.PENDING)
    ).where(
        Delivery.destination == destination,
        Delivery.failure_count > 0,
        Delivery.attempted_at >= since,
    )
    return RetryProgress(*session.execute(query).one())
