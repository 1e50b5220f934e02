"""Putting result objects into the outbox, and taking them out again."""

from collections.abc import Iterable

from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid
from sqlalchemy import update
from sqlalchemy.orm import Session

from plugin.core.events import SERVICE, EventType, Principal
from plugin.core.result_types import (
    RECORD_WITHDRAWAL,
    REJECTION_NOTE,
    WITHDRAWAL_NOTICE,
    RecordType,
)
from plugin.core.settings import DestinationConfig
from plugin.database.audit_chain import record_event
from plugin.database.status import update_status
from plugin.database.tables import (
    ArchivedStudy,
    Delivery,
    DeliveryState,
    Report,
    ResultObject,
    Study,
    StudyState,
    get_deliveries,
    get_utc_now,
)
from plugin.delivery.recipients import list_destinations
from plugin.reports.rejection_note import build_rejection_note
from plugin.reports.report_data import EncodedObject, InstanceReference
from plugin.storage.installation import Installation


def store_object(
    installation: Installation, object_type: str, encoded: EncodedObject
) -> ResultObject:
    """Write the object to the spool, and return its row, which belongs to no report yet."""
    spool_entry = installation.spool.write_file([encoded.content])
    class_uid, series_uid, uid = encoded.reference
    return ResultObject(
        object_type=object_type,
        class_uid=class_uid,
        series_uid=series_uid,
        uid=uid,
        file=spool_entry.name,
        sha256=spool_entry.sha256,
    )


def get_reference(result: ResultObject) -> InstanceReference:
    """Return the object's SOP class, series and instance UIDs."""
    return InstanceReference(result.class_uid, result.series_uid, result.uid)


def is_result(result: ResultObject) -> bool:
    """Return False for an object that only takes back others."""
    return result.object_type not in (REJECTION_NOTE, WITHDRAWAL_NOTICE, RECORD_WITHDRAWAL)


def is_record(result: ResultObject) -> bool:
    """Return whether the object is for HL7 and FHIR destinations, and so is not DICOM."""
    return result.object_type in (*RecordType, RECORD_WITHDRAWAL)


def request_delivery(installation: Installation, session: Session, study: Study) -> None:
    """Have the study's latest valid result sent to each destination that lacks it."""
    if study.state is StudyState.REPORTED and study.reports and not study.reports[-1].obsolete:
        enqueue_report(installation, session, study.reports[-1])
        session.execute(update(ArchivedStudy).filter_by(study_id=study.id).values(needs_check=True))
    else:
        study.send_next_report = True


def enqueue_report(
    installation: Installation, session: Session, report: Report, key: str | None = None
) -> None:
    """Queue the report's objects wherever they are neither queued nor delivered, or at `key`."""
    study = report.study
    update_status(session, study)
    report.queued = True
    results = [r for r in report.objects if is_result(r) and not r.file_removed]
    is_signed = report.signed_by is not None
    for destination in list_destinations(installation, session, study, is_signed=is_signed):
        if key not in (None, destination.key):
            continue
        if destination.is_record:
            selected = _select_record(session, report, results, destination)
        else:
            selected = [result for result in results if not is_record(result)]
        queued = [_queue_object(installation, session, result, destination) for result in selected]
        if any(queued):
            record_event(
                session,
                EventType.REPORT_QUEUED,
                study,
                version=report.version,
                destination=destination.key,
            )


def requeue_delivery(delivery: Delivery) -> None:
    """Make a cancelled or delivered delivery due again, as if it had never been tried."""
    delivery.state, delivery.due_at = DeliveryState.PENDING, get_utc_now()
    delivery.failure_count = 0


def cancel_deliveries(
    session: Session, deliveries: Iterable[Delivery], principal: Principal
) -> None:
    """Cancel those of `deliveries` that are unfinished."""
    for delivery in deliveries:
        if delivery.due_at:
            delivery.state, delivery.due_at = DeliveryState.CANCELLED, None
            details = {"instance_uid": delivery.object.uid, "destination": delivery.destination}
            study = delivery.object.report.study
            update_status(session, study)
            record_event(
                session, EventType.DELIVERY_CANCELLED, study, principal=principal, **details
            )


def cancel_preliminary(session: Session, study: Study, principal: Principal) -> None:
    """Cancel undelivered results, but not the notes that reject what is already replaced."""
    deliveries = get_deliveries(study)
    delivered_ids = {d.id for d in deliveries if d.state is DeliveryState.DELIVERED}
    cancel_deliveries(
        session,
        [d for d in deliveries if not d.task_id and d.after_id not in delivered_ids],
        principal,
    )


def get_note_series(study: Study) -> tuple[str, int]:
    """Return the series UID and the instance number for the study's next rejection note."""
    notes = [
        result
        for r in study.reports
        for result in r.objects
        if result.object_type == REJECTION_NOTE
    ]
    return notes[0].series_uid if notes else generate_uid(None), len(notes) + 1


def _select_record(
    session: Session, report: Report, results: list[ResultObject], destination: DestinationConfig
) -> list[ResultObject]:
    """Return the one of `results` that a record destination lacks, if any.

    Its undelivered earlier versions are cancelled, because a retry could overwrite this one.
    """
    deliveries = [
        delivery
        for delivery in get_deliveries(report.study)
        if delivery.destination == destination.key and not delivery.task_id
    ]
    if any(
        d.object.report is report and d.state is not DeliveryState.CANCELLED for d in deliveries
    ):
        return []
    by_type = {result.object_type: result for result in results}
    with_pdf = by_type.get(RecordType.WITH_PDF) if destination.attach_pdf else None
    if (result := with_pdf or by_type.get(RecordType.PLAIN)) is None:
        return []
    cancel_deliveries(session, deliveries, SERVICE)
    return [result]


def _queue_object(
    installation: Installation,
    session: Session,
    result: ResultObject,
    destination: DestinationConfig,
) -> bool:
    """Return False if the destination already has a delivery of `result` that is not cancelled."""
    delivery = next((d for d in result.deliveries if d.destination == destination.key), None)
    if delivery is None:
        session.add(delivery := Delivery(object=result, destination=destination.key))
    elif delivery.state is DeliveryState.CANCELLED:
        requeue_delivery(delivery)
    else:
        return False
    if destination.rejection_notes:
        session.flush()
        _reject_replaced(installation, delivery)
    return True


def _reject_replaced(installation: Installation, replacement: Delivery) -> None:
    """Queue a note, to follow `replacement`, for the earlier versions that no note rejects yet."""
    report = replacement.object.report
    study, key = report.study, replacement.destination
    deliveries = [d for d in get_deliveries(study) if d.destination == key]
    followed_by_note = {d.after_id for d in deliveries if d.state is not DeliveryState.CANCELLED}
    replaced: list[InstanceReference] = []
    for delivery in deliveries:
        if delivery.object.object_type != replacement.object.object_type:
            continue
        if delivery.id in followed_by_note:
            replaced.clear()
        if delivery is not replacement and (delivery.due_at or delivery.stored_at):
            replaced.append(get_reference(delivery.object))
    if replaced:
        reason = codes.DCM.RejectedForQualityReasons
        note = build_rejection_note(
            study.uid, study.patient_study_attributes, replaced, reason, *get_note_series(study)
        )
        report.objects.append(result := store_object(installation, REJECTION_NOTE, note))
        result.deliveries.append(Delivery(destination=key, after_id=replacement.id))
