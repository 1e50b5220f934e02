"""Choosing the destinations of a study's results."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.settings import DestinationConfig
from plugin.database.tables import Image, ImageState, Study
from plugin.storage.installation import Installation


def list_destinations(
    installation: Installation, session: Session, study: Study, *, is_signed: bool
) -> list[DestinationConfig]:
    """Return the destinations that have no `senders`, or list a sender of the study's images.

    Unless `is_signed`, they must also accept preliminary results.
    """
    query = select(Image.calling_ae_title).filter_by(study_id=study.id).distinct()
    callers = set(session.scalars(query.where(Image.state != ImageState.DISCARDED)))
    return [
        destination
        for destination in installation.settings.destinations
        if (not destination.senders or callers & set(destination.senders))
        and (is_signed or destination.accepts_preliminary)
    ]
