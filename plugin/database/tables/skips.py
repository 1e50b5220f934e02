"""The studies that users have skipped in the review queue."""

from datetime import datetime

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from plugin.database.tables.base import Base


class StudySkip(Base):
    """A study that is left out of one user's review queue. These rows expire."""

    __tablename__ = "study_skips"
    __table_args__ = (UniqueConstraint("user_id", "study_id"),)

    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    expires_at: Mapped[datetime]
