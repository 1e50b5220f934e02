"""Retrying an image after a temporary failure, also when the wall clock is set back."""

from datetime import timedelta

from sqlalchemy import ColumnElement, or_
from sqlalchemy.orm import Session

from plugin.core.events import EventType
from plugin.database.audit_chain import record_event
from plugin.database.status import update_status
from plugin.database.tables import Image, StudyState, get_utc_now
from plugin.runtime.backoff import CLOCK_TOLERANCE, Backoff

IMAGE_BACKOFF = Backoff(1, 60)


def build_image_due_condition() -> ColumnElement[bool]:
    """Return the SQL condition that an image is not waiting for a retry."""
    current_time = get_utc_now()
    horizon = current_time + timedelta(seconds=IMAGE_BACKOFF.max_seconds) + CLOCK_TOLERANCE
    return or_(Image.retry_at.is_(None), ~Image.retry_at.between(current_time, horizon))


def defer_image(session: Session, image: Image, error_message: str) -> None:
    """Try the image again later, behind the others. Its study shows `error_message` meanwhile."""
    image.retry_count += 1
    image.retry_at = get_utc_now() + IMAGE_BACKOFF.get_delay(image.retry_count)
    study, note = image.study, f"an image is tried again: {error_message}"
    is_new_note = study.state is StudyState.RECEIVING and study.note != note
    if is_new_note:
        update_status(session, study)
        study.note = note
    if is_new_note or image.retry_count == 1:
        record_event(
            session, EventType.IMAGE_DEFERRED, study, instance_uid=image.uid, cause=error_message
        )


def clear_retries(session: Session, image: Image) -> None:
    """Reset the image's failure counts, and the note that they put on its study."""
    if image.retry_count and image.study.state is StudyState.RECEIVING:
        update_status(session, image.study)
        image.study.note = ""
    image.crash_count, image.retry_count, image.retry_at = 0, 0, None
