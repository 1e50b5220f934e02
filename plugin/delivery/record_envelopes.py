"""Deciding for which patient, and with which status, a result goes to a record destination."""

import hashlib
import json
from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_listener.undecoded_text import is_undecoded
from plugin.core.identity import has_real_id
from plugin.core.records import ObservationType, RecordContent, RecordEnvelope, RecordStatus
from plugin.core.settings import DestinationConfig
from plugin.database.tables import Delivery, Study, Task, TaskType, get_deliveries
from plugin.delivery import outbox, tasks
from plugin.storage.installation import Installation

_NO_AUTHORITY = (
    "the images have no Issuer of Patient ID. Set assigning_authority for this destination and "
    "restart Antrum, which then sends it"
)
_SIGNED_STATUSES = (RecordStatus.FINAL, RecordStatus.CORRECTED)


def get_authority(study: Study, destination: DestinationConfig) -> str:
    """Return the assigning authority of the study's patient ID, or "" if it is unknown."""
    return study.patient_study_attributes["IssuerOfPatientID"] or destination.assigning_authority


def find_identity_problem(study: Study, destination: DestinationConfig) -> str | None:
    """Return why `destination` could not identify the study's patient and what to do, or None."""
    attributes, authority = study.patient_study_attributes, get_authority(study, destination)
    if not has_real_id(attributes):
        return "the patient ID is empty or a placeholder. Correct it in the PACS"
    if is_undecoded(attributes["PatientID"]) or is_undecoded(authority):
        return (
            "the patient ID or its issuer is in an unknown character set. Set "
            "caller_character_sets, and have the PACS send the study again"
        )
    return None if authority else _NO_AUTHORITY


def build_envelope(delivery: Delivery, content: RecordContent, authority: str) -> RecordEnvelope:
    """Return the envelope of a result, given the earlier messages that may have been stored."""
    study = delivery.object.report.study
    attributes = study.patient_study_attributes
    identity = json.dumps([study.id, study.uid, attributes["PatientID"], authority])
    report_id = hashlib.sha256(identity.encode()).hexdigest()[:15]  # OBR-3 has 22 characters
    earlier = [
        other.envelope
        for other in get_deliveries(study)
        if other.destination == delivery.destination
        and other is not delivery
        and (other.stored_at or other.maybe_stored)
        and other.envelope
        and other.envelope.report_id == report_id
    ]
    status = RecordStatus.PRELIMINARY
    if content.signer_name is not None:
        has_final = any(envelope.status in _SIGNED_STATUSES for envelope in earlier)
        status = RecordStatus.CORRECTED if has_final else RecordStatus.FINAL
    sent_keys = {each.key for each in content.list_types()}
    return RecordEnvelope(
        report_id=report_id,
        study_uid=study.uid,
        patient_study_attributes=attributes,
        assigning_authority=authority,
        status=status,
        sent_types=content.list_types(),
        retracted_types=[each for each in list_sent_types(earlier) if each.key not in sent_keys],
    )


def list_sent_types(envelopes: Iterable[RecordEnvelope]) -> list[ObservationType]:
    """Return the latest observation type for each key that occurs in `envelopes`."""
    return list({each.key: each for e in envelopes for each in e.sent_types}.values())


def withdraw_misfiled_records(
    session: Session, study: Study, destination: DestinationConfig | None = None
) -> None:
    """Open a withdrawal task wherever a result is under a former patient ID or authority.

    With `destination`, only that one is examined, and its `assigning_authority` counts too.
    """
    attributes = study.patient_study_attributes
    authority = (
        get_authority(study, destination) if destination else attributes["IssuerOfPatientID"]
    )
    for delivery in tasks.get_wrong_results(study, destination.key if destination else None):
        envelope = delivery.envelope
        if envelope and (
            envelope.patient_study_attributes["PatientID"] != attributes["PatientID"]
            or authority not in ("", envelope.assigning_authority)
        ):
            tasks.open_task(session, TaskType.WITHDRAWAL, study, delivery.destination)


def requeue_identified_records(installation: Installation, session: Session) -> None:
    """Queue the results that lacked only an `assigning_authority` that is now configured."""
    keys = [each.key for each in installation.settings.destinations if each.assigning_authority]
    query = select(Task).where(
        tasks.IS_OPEN, Task.error_message == _NO_AUTHORITY, Task.destination.in_(keys)
    )
    for task in session.scalars(query).all():
        tasks.close_task(session, task, "assigning_authority has been set")
        report = task.study.reports[-1]
        if report.queued and not report.obsolete:
            outbox.enqueue_report(installation, session, report, task.destination)
