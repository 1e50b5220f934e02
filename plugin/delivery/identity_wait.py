"""Postponing DICOM results until the PACS shows the identity that an ADT message has stated."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.events import EventType
from plugin.core.identity import PatientStudyAttributes, find_updated_details, has_same_real_id
from plugin.core.result_types import ResultType
from plugin.database.tables import (
    ArchivedStudy,
    Delivery,
    DeliveryState,
    Study,
    get_applied_updates,
    get_utc_now,
)
from plugin.delivery import receipts

_MAX_FAILURE_COUNT = 7  # a query every 64 s
_NOT_LISTED_YET = "waiting until it shows the patient details of an ADT message"
_NOT_QUERYABLE = (
    "waiting until the PACS sends this study with the patient details of an ADT message, "
    "because no query shows them"
)


def postpone_until_confirmed(
    session: Session, delivery: Delivery, listed: list[PatientStudyAttributes] | None
) -> bool:
    """Return whether the delivery has to wait, and if so schedule its next attempt.

    `listed` is the destination's response for the study, or None if it cannot be queried.
    """
    if delivery.object.object_type not in ResultType:  # only a DICOM result depends on the PACS
        return False
    study = delivery.object.report.study
    if not (expected := _find_unconfirmed_details(study)):
        return False
    archived_rows = session.scalars(select(ArchivedStudy).filter_by(study_id=study.id)).all()
    archived = next((a for a in archived_rows if a.destination == delivery.destination), None)
    if listed == [] and archived:  # the study was removed, which the caller handles
        return False
    for listing in listed or [each.patient_study_attributes for each in archived_rows]:
        if _shows_details(listing, study, expected):
            if listed and archived:  # this change of the listing is known, in any letter case
                confirmed = {keyword: listing[keyword] for keyword in expected}
                archived.patient_study_attributes = archived.patient_study_attributes | confirmed
            return False
    reason = _NOT_LISTED_YET if listed else _NOT_QUERYABLE
    delivery.failure_count = min(delivery.failure_count + 1, _MAX_FAILURE_COUNT)
    delivery.state, delivery.attempted_at = DeliveryState.PENDING, get_utc_now()
    delivery.due_at = get_utc_now() + receipts.FAILURE_BACKOFF.get_delay(delivery.failure_count)
    if delivery.response != reason or delivery.failure_count == 1:
        receipts.record_response(session, EventType.DELIVERY_POSTPONED, delivery, reason)
    return True


def _find_unconfirmed_details(study: Study) -> PatientStudyAttributes:
    """Return the study's attributes that an update has set, and no later image has stated."""
    unconfirmed: PatientStudyAttributes = {}
    latest_updates = {
        keyword: update
        for update in get_applied_updates(study)
        for keyword, value in update.corrected.items()
        if value != update.previous[keyword]
    }
    for keyword, update in latest_updates.items():
        detail = {keyword: study.patient_study_attributes[keyword]}
        later_images = (image for image in study.images if image.id > (update.last_image_id or 0))
        if all(find_updated_details(i.patient_study_attributes, detail) for i in later_images):
            unconfirmed |= detail
    return unconfirmed


def _shows_details(
    listing: PatientStudyAttributes, study: Study, expected: PatientStudyAttributes
) -> bool:
    """An empty value contradicts nothing, because an archive need not return every key."""
    present = {keyword: value for keyword, value in expected.items() if listing[keyword]}
    is_same_patient = has_same_real_id(listing, study.patient_study_attributes)
    return is_same_patient and not find_updated_details(listing, present)
