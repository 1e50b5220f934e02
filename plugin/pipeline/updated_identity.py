"""Giving a study the identity that an ADT message states."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from monai_bundle.training.data.labelled_image import normalise_text
from plugin.core.events import Principal
from plugin.core.identity import PatientStudyAttributes
from plugin.database.tables import (
    Image,
    ImageState,
    Patient,
    PatientUpdate,
    RejectedInstance,
    Study,
    get_utc_now,
)
from plugin.pipeline import corrections


def add_update(
    session: Session, study: Study, source: PatientUpdate, corrected: PatientStudyAttributes
) -> PatientUpdate:
    """Add and return an unapplied update of `study`, from the same message as `source`."""
    update = PatientUpdate(
        study_id=study.id,
        patient_id=study.patient_id,
        message_digest=source.message_digest,
        event_at=source.event_at,
        previous=study.patient_study_attributes,
        corrected=corrected,
    )
    session.add(update)
    return update


def apply_update(
    session: Session, study: Study, update: PatientUpdate, principal: Principal
) -> None:
    """Correct the study as a resend from the PACS would. `update` must be its newest."""
    update.last_image_id = session.scalar(select(func.max(Image.id))) or 0
    attributes = study.patient_study_attributes | update.corrected
    if patient_id := update.corrected.get("PatientID"):
        _transfer_enrolment(session, study.patient_id, patient_id)
        study.patient_id = patient_id
    due_at = study.due_at or get_utc_now()
    corrections.set_study_attributes(session, study, attributes, principal, due_at)
    rejected = select(Image.uid).filter_by(study_id=study.id, state=ImageState.REJECTED)
    session.add_all(
        RejectedInstance(instance_uid=uid, patient_study_attributes=attributes)
        for uid in session.scalars(rejected).all()
    )


def _transfer_enrolment(session: Session, previous_id: str, patient_id: str) -> None:
    """Keep the patient's side of the split. A patient who may have been trained on stays there."""
    previous, current = (
        session.scalar(select(Patient).filter_by(key=normalise_text(each)))
        for each in (previous_id, patient_id)
    )
    if previous and current:
        current.held_out &= previous.held_out
    elif previous:
        key = normalise_text(patient_id)
        session.add(Patient(key=key, held_out=previous.held_out, pseudonym=previous.pseudonym))
