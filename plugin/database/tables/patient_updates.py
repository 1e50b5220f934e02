"""What ADT messages have stated about the patients of studies."""

from datetime import datetime

from sqlalchemy import ForeignKey, select
from sqlalchemy.orm import Mapped, mapped_column, object_session

from plugin.database.tables.base import Base, get_utc_now
from plugin.database.tables.studies import Study


class PatientUpdate(Base):
    """The effect of one ADT message on one study. A row is never modified."""

    __tablename__ = "patient_updates"

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    patient_id: Mapped[str] = mapped_column(index=True)
    """The study's patient ID before the update."""
    message_digest: Mapped[str]
    event_at: Mapped[datetime]
    """The time that the message states, by which messages are ordered."""
    received_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    previous: Mapped[dict[str, str]]
    """The study's attributes before the update."""
    corrected: Mapped[dict[str, str]]
    """The attributes that change, or that confirm a correction from the PACS. It may be empty."""
    last_image_id: Mapped[int | None]
    """The newest image in the database when it was applied. None if it was not applied."""


def get_patient_updates(study: Study) -> list[PatientUpdate]:
    """Return all the study's updates, oldest first."""
    session = object_session(study)
    assert session
    query = select(PatientUpdate).filter_by(study_id=study.id).order_by(PatientUpdate.id)
    return list(session.scalars(query))


def get_applied_updates(study: Study) -> list[PatientUpdate]:
    """Return the updates that have changed the study, oldest first."""
    return [each for each in get_patient_updates(study) if each.last_image_id is not None]


def list_identities(study: Study) -> list[dict[str, str]]:
    """Return the study's attributes, followed by those that updates have replaced."""
    return [study.patient_study_attributes, *(each.previous for each in get_applied_updates(study))]
