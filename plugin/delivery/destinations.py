"""Synchronising the outbox with the configured destinations."""

from dataclasses import dataclass
from datetime import datetime
from urllib.parse import urlsplit

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session, aliased

from plugin.core.errors import ApplicationError
from plugin.core.events import SERVICE, EventType, Principal
from plugin.core.settings import DestinationConfig
from plugin.database.audit_chain import record_event
from plugin.database.outbox_queries import DELIVERIES_WITH_STUDY, IS_HELD
from plugin.database.tables import (
    ArchivedStudy,
    Delivery,
    DeliveryState,
    KnownDestination,
    Task,
    get_utc_now,
)
from plugin.delivery import outbox, tasks
from plugin.delivery.record_envelopes import requeue_identified_records
from plugin.storage.installation import Installation


@dataclass(frozen=True)
class RetryRequest:
    """What a retry has made due at `destination`."""

    destination: str
    requested_at: datetime
    object_count: int
    """Failed or moved objects, without those that a hold blocks."""
    task_count: int
    moved: bool
    """Whether the outbox of a removed destination has been moved to `destination`."""


def register_destinations(installation: Installation) -> None:
    """Record the configured destinations.

    A destination with a new key and the same host and port keeps its outbox.
    """
    endpoints = {d.key: _get_endpoint(d) for d in installation.settings.destinations}
    with installation.database.begin_write() as session:
        for destination in installation.settings.destinations:
            if not _can_take_outbox(session, destination, destination.key):
                raise ApplicationError(
                    f"The outbox of {destination.key} has results for another protocol than "
                    f'"{destination.protocol}". Give the destination another name.'
                )
        known = {row.key: row for row in session.scalars(select(KnownDestination))}
        for key in endpoints.keys() - known.keys():
            endpoint = endpoints[key]
            removed = [k for k in known.keys() - endpoints.keys() if known[k].endpoint == endpoint]
            added = [k for k in endpoints.keys() - known.keys() if endpoints[k] == endpoint]
            if len(removed) == len(added) == 1:
                _move_outbox(session, removed[0], key, SERVICE)
            session.add(KnownDestination(key=key, endpoint=endpoint))
        for key in known.keys() & endpoints.keys():
            known[key].endpoint = endpoints[key]
        session.execute(delete(KnownDestination).where(KnownDestination.key.not_in(endpoints)))
        requeue_identified_records(installation, session)


def retry_deliveries(
    installation: Installation, key: str, principal: Principal, target: str | None = None
) -> RetryRequest:
    """Make the failed deliveries and the tasks of the destination `key` due now.

    If that is no longer configured, its outbox moves to `target`, which may be omitted if there
    is only one destination of its kind: DICOM, or HL7 and FHIR.
    """
    configured = [destination.key for destination in installation.settings.destinations]
    is_removed = key not in configured
    is_failing = (Delivery.failure_count > 0) & (Delivery.state == DeliveryState.PENDING)
    count_query = DELIVERIES_WITH_STUDY.with_only_columns(func.count(Delivery.id)).where(
        Delivery.destination == key,
        Delivery.due_at.is_not(None) if is_removed else is_failing,
        ~IS_HELD,
    )
    with installation.database.begin_write() as session:
        requested_at, object_count = get_utc_now(), session.scalars(count_query).one()
        if is_removed:
            configured = [
                destination.key
                for destination in installation.settings.destinations
                if _can_take_outbox(session, destination, key)
            ]
            candidates = [name for name in configured if target in (None, name)]
            if len(candidates) != 1:
                raise ApplicationError(
                    f"No destination is called {key}. Choose the one that replaces it, from: "
                    f"{', '.join(configured) or 'none is configured for its protocol'}."
                )
            _move_outbox(session, key, candidates[0], principal)
            key = candidates[0]
        delivery_update = update(Delivery).filter_by(destination=key).where(is_failing)
        session.execute(delivery_update.values(due_at=requested_at))
        task_update = update(Task).where(tasks.IS_OPEN, Task.due_at.is_not(None))
        task_update = task_update.filter_by(destination=key).values(due_at=requested_at)
        task_count = len(session.scalars(task_update.returning(Task.id)).all())
        destination_update = update(KnownDestination).filter_by(key=key)
        session.execute(destination_update.values(retry_count=KnownDestination.retry_count + 1))
        record_event(
            session,
            EventType.DELIVERY_RETRIED,
            principal=principal,
            destination=key,
            objects=object_count,
            tasks=task_count,
        )
    return RetryRequest(key, requested_at, object_count, task_count, moved=is_removed)


def _move_outbox(session: Session, old_key: str, new_key: str, principal: Principal) -> None:
    """Delivered rows move too, so that a later withdrawal finds the destination."""
    other_delivery = aliased(Delivery)
    at_new_key = Delivery.object_id.in_(
        select(other_delivery.object_id).filter_by(destination=new_key)
    )
    at_old_key = Delivery.destination == old_key
    redundant = select(Delivery).where(at_old_key, at_new_key, Delivery.due_at.is_not(None))
    outbox.cancel_deliveries(session, session.scalars(redundant).all(), principal)
    session.execute(update(Delivery).where(at_old_key, ~at_new_key).values(destination=new_key))
    session.execute(update(Task).filter_by(destination=old_key).values(destination=new_key))
    # Nothing shows that it is the same archive, so its studies have to be listed again.
    session.execute(delete(ArchivedStudy).filter_by(destination=old_key))
    record_event(
        session,
        EventType.DESTINATION_RENAMED,
        principal=principal,
        old_key=old_key,
        new_key=new_key,
    )


def _can_take_outbox(session: Session, destination: DestinationConfig, key: str) -> bool:
    """Return whether the outbox `key` is empty, or has the kind of object `destination` takes."""
    delivery = session.scalar(select(Delivery).filter_by(destination=key).limit(1))
    return delivery is None or outbox.is_record(delivery.object) == destination.is_record


def _get_endpoint(destination: DestinationConfig) -> str:
    if destination.is_record:  # one server may offer both DICOMweb and FHIR
        return f"{destination.protocol} {destination.address}"
    if destination.url:
        return urlsplit(str(destination.url)).netloc
    return f"{destination.host}:{destination.port}"
