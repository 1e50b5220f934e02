"""Recording a destination's response for an object."""

from collections.abc import Iterable
from datetime import timedelta
from functools import partial

import structlog
from sqlalchemy import Select, delete, or_, select
from sqlalchemy.orm import Session

from dicom_listener.client.store import StoreResponse
from dicom_listener.commitment import CommitmentReport
from plugin.core import metrics
from plugin.core.events import EventType
from plugin.core.settings import DestinationConfig
from plugin.database.audit_chain import record_event
from plugin.database.engine import run_after_commit
from plugin.database.status import update_status
from plugin.database.tables import Delivery, DeliveryState, SupersededCommitment, Task, get_utc_now
from plugin.delivery import tasks
from plugin.runtime.backoff import Backoff
from plugin.storage.installation import Installation

FAILURE_BACKOFF = Backoff(1, 3600)
_MAX_FAILURES_WITHOUT_STATUS = 7  # a wait of 64 s
_AWAITING_COMMITMENT = "sent again; no storage commitment report has confirmed it yet"

log = structlog.get_logger()


def find_delivery(session: Session, delivery_id: int, object_uid: str) -> Delivery | None:
    """Return the delivery, or None if its patient has been erased. SQLite may reuse its ID."""
    delivery = session.get(Delivery, delivery_id)
    return delivery if delivery and delivery.object.uid == object_uid else None


def record_store_response(
    installation: Installation,
    destination: DestinationConfig,
    previous: Delivery,
    response: StoreResponse,
) -> None:
    """Record the outcome of one attempt. `previous` is the delivery as it was before it."""
    with installation.database.begin_write() as session:
        delivery = find_delivery(session, previous.id, previous.object.uid)
        if delivery is None:
            return None
        delivery.attempted_at = get_utc_now()
        if delivery.state is DeliveryState.DELIVERED:  # by a late commitment report
            return None
        if not response.stored:
            delivery.maybe_stored = previous.maybe_stored or not response.conclusive
            return _record_failure(
                session, delivery, response.description, has_status=response.conclusive
            )
        delivery.stored_at = get_utc_now()
        if destination.storage_commitment and delivery.due_at:
            # If no commitment report arrives in time, the object is sent again.
            delivery.state = DeliveryState.STORED
            delivery.due_at = get_utc_now() + timedelta(seconds=destination.commitment_seconds)
            record_response(session, EventType.OBJECT_STORED, delivery, response.description)
            if delivery.failure_count:  # the study's note shows the response
                delivery.response = _AWAITING_COMMITMENT
            return None
        return record_delivered(session, delivery, response.description)


def record_commitment_request(
    installation: Installation, delivery_ids: Iterable[int], transaction_uid: str
) -> None:
    """Make `transaction_uid` the latest request of each delivery, and keep the earlier ones."""
    with installation.database.begin_write() as session:
        for delivery_id in delivery_ids:
            delivery = session.get_one(Delivery, delivery_id)
            if delivery.state is not DeliveryState.STORED:
                continue
            if delivery.transaction_uid:
                session.add(
                    SupersededCommitment(
                        delivery_id=delivery_id, transaction_uid=delivery.transaction_uid
                    )
                )
            delivery.transaction_uid = transaction_uid


def is_commitment_pending(installation: Installation, transaction_uid: str) -> bool:
    """Return whether a report on `transaction_uid` could still finish a delivery."""
    with installation.database.begin_read() as session:
        query = _select_requested(transaction_uid).where(Delivery.state == DeliveryState.STORED)
        return session.scalar(query.limit(1)) is not None


def record_commitment(installation: Installation, commitment: CommitmentReport) -> None:
    """Mark each object in the report as delivered, or as failed so that it is sent again.

    A success counts however late it is. A failure counts only for an object's latest request.
    """
    with installation.database.begin_write() as session:
        for delivery in session.scalars(_select_requested(commitment.transaction_uid)).all():
            uid = delivery.object.uid
            if uid in commitment.failure_reasons:
                if delivery.transaction_uid == commitment.transaction_uid:
                    reason = commitment.failure_reasons[uid]
                    _record_failure(session, delivery, f"storage commitment failed: 0x{reason:04X}")
            elif uid in commitment.committed_uids:
                record_delivered(session, delivery, "storage committed")


def record_commitment_timeouts(
    installation: Installation, destination: DestinationConfig, delivery_ids: Iterable[int]
) -> None:
    """Mark as failed, and schedule again, those deliveries that still await their commitment."""
    error_message = (
        f"no storage commitment report within {destination.commitment_seconds:g} s; check that it "
        "has Antrum's AE title and address, or raise commitment_seconds"
    )
    with installation.database.begin_write() as session:
        for delivery_id in delivery_ids:
            delivery = session.get_one(Delivery, delivery_id)
            if delivery.state is DeliveryState.STORED:
                _record_failure(session, delivery, error_message)


def _select_requested(transaction_uid: str) -> Select[Delivery]:
    """Return a query for the unfinished deliveries that the request `transaction_uid` named."""
    superseded = select(SupersededCommitment.delivery_id).filter_by(transaction_uid=transaction_uid)
    return select(Delivery).where(
        or_(Delivery.transaction_uid == transaction_uid, Delivery.id.in_(superseded)),
        Delivery.due_at.is_not(None),
    )


def record_delivered(session: Session, delivery: Delivery, response: str) -> None:
    """Finish the delivery, and close the tasks that it completes."""
    delivery.state, delivery.due_at = DeliveryState.DELIVERED, None
    if delivery.transaction_uid:
        session.execute(delete(SupersededCommitment).filter_by(delivery_id=delivery.id))
        delivery.transaction_uid = None
    elapsed_seconds = (get_utc_now() - delivery.created_at).total_seconds()
    run_after_commit(session, partial(metrics.delivery_seconds.observe, elapsed_seconds))
    record_response(session, EventType.OBJECT_DELIVERED, delivery, response)
    report = delivery.object.report
    if delivery.task_id:
        task = session.get_one(Task, delivery.task_id)
        is_waiting_for_notices = not (task.closed_at or task.due_at or task.manual)
        if is_waiting_for_notices and not any(d.due_at for d in tasks.get_notices(session, task)):
            tasks.close_task(session, task, "the withdrawal has been delivered")
    elif not report.obsolete:
        tasks.close_replaced_tasks(session, report.study, delivery.destination)


def record_response(
    session: Session, event_type: EventType, delivery: Delivery, response: str
) -> None:
    """Store the destination's response on the delivery, and audit it."""
    update_status(session, delivery.object.report.study)
    delivery.response = response
    result = delivery.object
    record_event(
        session,
        event_type,
        result.report.study,
        object=result.object_type,
        version=result.report.version,
        destination=delivery.destination,
        instance_uid=result.uid,
        answer=response,
    )


def _record_failure(
    session: Session, delivery: Delivery, error_message: str, *, has_status: bool = True
) -> None:
    """Schedule a retry. A failure without a status may be an outage: retry soon, audit once."""
    is_repeat = not has_status and delivery.failure_count > 0 and error_message == delivery.response
    delivery.failure_count += 1
    if not has_status:
        delivery.failure_count = min(delivery.failure_count, _MAX_FAILURES_WITHOUT_STATUS)
    metrics.failure_counter.labels("delivery").inc()
    if delivery.due_at:  # not cancelled in the meantime
        delivery.state = DeliveryState.PENDING
        delivery.due_at = get_utc_now() + FAILURE_BACKOFF.get_delay(delivery.failure_count)
    if not is_repeat:
        object_type = delivery.object.object_type
        log.warning(
            "delivery_failed",
            destination=delivery.destination,
            kind=object_type,
            cause=error_message,
        )
        record_response(session, EventType.DELIVERY_FAILED, delivery, error_message)
