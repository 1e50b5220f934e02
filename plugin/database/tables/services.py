"""Stored models, their activations, and the heartbeats of services."""

from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from plugin.database.tables.base import Base, get_utc_now


class StoredModel(Base):
    """A bundle in the installation's models directory."""

    __tablename__ = "models"

    hash: Mapped[str] = mapped_column(unique=True)
    origin: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class Activation(Base):
    """A change of the active model. The latest row is the current one."""

    __tablename__ = "activations"

    model_hash: Mapped[str | None] = mapped_column(ForeignKey("models.hash"))
    configured_hash: Mapped[str | None]
    """The hash of the `bundle` setting at the time, to distinguish a change from a restart."""
    previous_id: Mapped[int | None] = mapped_column(ForeignKey("activations.id"))
    """The activation that a rollback restores."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class Heartbeat(Base):
    """The latest heartbeat of a running service."""

    __tablename__ = "heartbeats"

    service: Mapped[str] = mapped_column(unique=True)
    at: Mapped[datetime]
