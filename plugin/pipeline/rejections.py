"""Applying the IOCM rejection notes that a PACS sends."""

from collections import defaultdict
from itertools import batched

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_listener.header import Header
from dicom_listener.iocm import RejectionCode, RejectionNote
from plugin.core.events import EventType, Principal
from plugin.core.identity import PatientStudyAttributes, is_same_person
from plugin.database.audit_chain import record_event
from plugin.database.tables import (
    CURRENT_STATES,
    Image,
    ImageState,
    RejectedInstance,
    get_utc_now,
    list_identities,
)
from plugin.pipeline import corrections, resolution


def apply_rejection_note(
    session: Session, note: RejectionNote, header: Header, sender: Principal
) -> None:
    """Remove the instances that `note` names, and keep them out from now on.

    Except for quality, a note says that they are not of this patient. So where they are on record
    under the note's patient, another patient's copy of them stays.
    """
    images = [
        image
        for uids in batched(note.instance_uids, 500, strict=False)
        for image in session.scalars(select(Image).where(Image.uid.in_(uids)))
    ]
    attribute_sets: list[PatientStudyAttributes] = [{}]
    if note.code is not RejectionCode.QUALITY:
        same_patient = [
            i
            for i in images
            if is_same_person(i.study.patient_study_attributes, header.patient_study_attributes)
        ]
        images = same_patient or images
        studies = {image.study for image in images}
        attribute_sets = [each for study in studies for each in list_identities(study)] or [
            header.patient_study_attributes
        ]
    session.add_all(
        RejectedInstance(instance_uid=uid, patient_study_attributes=attributes)
        for uid in note.instance_uids
        for attributes in attribute_sets
    )
    by_study = defaultdict(list)
    for image in images:
        if image.state in (*CURRENT_STATES, ImageState.COMPARING):
            by_study[image.study].append(image)
    for study in by_study or [None]:
        record_event(
            session,
            EventType.REJECTION_NOTE_RECEIVED,
            study,
            principal=sender,
            instance_uid=header.instance_uid,
            study_uid=header.study_uid,
            reason=note.code.name.lower().replace("_", " "),
            instances=len(note.instance_uids),
        )
    for study, rejected in by_study.items():
        due_at = study.due_at or get_utc_now()
        corrections.remove_images(session, rejected, ImageState.REJECTED, sender, due_at)
    resolution.settle_holds(session, by_study, sender)


def is_rejected(session: Session, header: Header) -> bool:
    """Return whether a note has rejected this instance, for this patient or for all."""
    query = select(RejectedInstance.patient_study_attributes).filter_by(
        instance_uid=header.instance_uid
    )
    return any(
        not each or is_same_person(each, header.patient_study_attributes)
        for each in session.scalars(query)
    )
