"""Deciding whether a delivery may be sent, at the moment of sending."""

from io import BytesIO

from pydicom import dcmread
from sqlalchemy import exists, or_
from sqlalchemy.orm import Session, aliased, contains_eager

from dicom_listener.header import get_patient_study_attributes
from plugin.core.events import SERVICE
from plugin.core.result_types import RecordType
from plugin.database.outbox_queries import DELIVERIES_WITH_STUDY, IS_HELD
from plugin.database.queries import HAS_UNCOMPARED_RESEND
from plugin.database.tables import (
    Delivery,
    DeliveryState,
    Report,
    ResultObject,
    Study,
    Task,
    TaskType,
    get_deliveries,
)
from plugin.delivery import identity_wait, outbox, presence, tasks
from plugin.reports.report_data import EncodedObject

_replacement, _withdrawn_study = aliased(Delivery), aliased(Study)
# A record system may match by accession number, so a late withdrawal could delete the new result.
_FOLLOWS_RECORD_WITHDRAWAL = ResultObject.object_type.in_(RecordType) & exists().where(
    _withdrawn_study.uid == Study.uid,
    Task.study_id == _withdrawn_study.id,
    Task.destination == Delivery.destination,
    Task.task_type == TaskType.WITHDRAWAL,
    tasks.IS_OPEN,
)
SENDABLE_DELIVERIES = DELIVERIES_WITH_STUDY.options(
    contains_eager(Delivery.object).contains_eager(ResultObject.report).contains_eager(Report.study)
).where(
    Delivery.due_at.is_not(None),
    ~IS_HELD,
    ~HAS_UNCOMPARED_RESEND,
    ~_FOLLOWS_RECORD_WITHDRAWAL,
    or_(
        Delivery.after_id.is_(None),
        exists().where(
            _replacement.id == Delivery.after_id, _replacement.state == DeliveryState.DELIVERED
        ),
    ),
)
"""Unfinished deliveries that no hold, resend, withdrawal or earlier delivery blocks."""


def claim_delivery(
    session: Session, delivery_id: int, encoded: EncodedObject, listings: presence.ListingsByUid
) -> bool:
    """Return whether the delivery may be sent now, and if so record that it may get stored.

    One that must never be sent is cancelled. `listings` is what a query has just returned.
    """
    delivery = session.scalar(SENDABLE_DELIVERIES.where(Delivery.id == delivery_id))
    if delivery is None or delivery.object.uid != encoded.reference.uid:  # after an erasure
        return False
    report, key = delivery.object.report, delivery.destination
    study = report.study
    listed = listings.get(study.uid)
    if delivery.task_id:
        # A notice carries the patient that the destination listed, which may not be the study's.
        if listed is not None:
            attributes = get_patient_study_attributes(dcmread(BytesIO(encoded.content)))
            if not presence.find_listing(attributes, listed):
                tasks.restart_task(session, session.get_one(Task, delivery.task_id))
    elif report.obsolete:
        outbox.cancel_deliveries(session, [delivery], SERVICE)
    elif identity_wait.postpone_until_confirmed(session, delivery, listed):
        return False
    elif listed is not None and presence.has_listing_changed(session, key, study, listed):
        results = [d for d in get_deliveries(study) if d.destination == key and not d.task_id]
        outbox.cancel_deliveries(session, results, SERVICE)
        tasks.open_task(session, TaskType.REMOVED_STUDY, study, key)
    is_sendable = delivery.due_at is not None
    delivery.maybe_stored |= is_sendable
    return is_sendable
