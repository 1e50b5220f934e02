"""The patient split: every fifth reviewed patient is permanently held out of training."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from monai_bundle.training.data.labelled_image import normalise_text
from plugin.database.tables import Patient, Study

HOLD_OUT_INTERVAL = 5


def get_patient_key(study: Study) -> str:
    """Return the key that identifies the study's patient in a split.

    The issuer is ignored, because merging two patients cannot leak data across a split.
    """
    return (
        normalise_text(study.patient_id)
        or normalise_text(study.patient_study_attributes["PatientName"])
        or study.uid
    )


def enrol_patient(session: Session, study: Study) -> None:
    """Assign the study's patient to the training or the held-out set, unless already assigned."""
    key = get_patient_key(study)
    if session.scalar(select(Patient.id).where(Patient.key == key)) is None:
        ordinal = session.scalars(select(func.coalesce(func.max(Patient.id), 0))).one() + 1
        session.add(Patient(key=key, held_out=ordinal % HOLD_OUT_INTERVAL == 0))


def get_held_out_patients(session: Session) -> set[str]:
    """Return the keys of the held-out patients."""
    return set(session.scalars(select(Patient.key).where(Patient.held_out)))


def get_pseudonym(session: Session, study: Study) -> str:
    """Return the pseudonym of the study's patient, or "" if the patient is not enrolled."""
    return session.scalar(select(Patient.pseudonym).filter_by(key=get_patient_key(study))) or ""
