"""When a sender last sent an image."""

from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.database.tables import Image, ImageState

INACTIVITY_THRESHOLD = timedelta(days=3)
"""A longer time without an image is reported. A weekend is shorter."""


def find_last_arrival(session: Session) -> datetime | None:
    """Return when the last image arrived, not counting backfill, or None if none has."""
    query = select(Image.received_at).filter_by(backfilled=False).order_by(Image.id.desc()).limit(1)
    # One query for each state uses the index on (state, backfilled, id).
    timestamps = (session.scalar(query.filter_by(state=state)) for state in ImageState)
    return max(filter(None, timestamps), default=None)
