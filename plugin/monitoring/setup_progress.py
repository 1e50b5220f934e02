"""The facts in the database that show how far an installation has been set up."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import func, select

from plugin.core.events import EventType
from plugin.database.engine import Database
from plugin.database.tables import AuditEvent, ChainHead, Image, Patient

MAX_SEARCHED_EVENTS = 200_000
"""Event types have no index, so only this many of the latest events are searched."""


@dataclass(frozen=True)
class SetupProgress:
    """A time is None if there has been no such event."""

    last_image_at: datetime | None
    labelled_patient_count: int
    held_out_count: int
    last_backup_at: datetime | None
    """When the last backup among MAX_SEARCHED_EVENTS was started."""
    is_search_truncated: bool


def read_setup_progress(database: Database) -> SetupProgress:
    """Return the installation's progress."""
    with database.begin_read() as session:
        skipped_count = session.scalars(select(ChainHead.length)).one() - MAX_SEARCHED_EVENTS
        backup_query = select(AuditEvent.at).where(
            AuditEvent.id > skipped_count, AuditEvent.event_type == EventType.BACKUP_STARTED
        )
        backup_time = session.scalar(backup_query.order_by(AuditEvent.id.desc()).limit(1))
        patient_query = select(func.count(Patient.id), func.count().filter(Patient.held_out))
        patient_count, held_out_count = session.execute(patient_query).one()
        image_query = select(Image.received_at).order_by(Image.id.desc()).limit(1)
        return SetupProgress(
            last_image_at=session.scalar(image_query),
            labelled_patient_count=patient_count,
            held_out_count=held_out_count,
            last_backup_at=datetime.fromisoformat(backup_time) if backup_time else None,
            is_search_truncated=skipped_count > 0,
        )
