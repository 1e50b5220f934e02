"""Reports, their DICOM objects, the outbox, and repair tasks at destinations."""

from datetime import datetime
from enum import StrEnum

from sqlalchemy import ForeignKey, Index, UniqueConstraint, select
from sqlalchemy.orm import Mapped, contains_eager, mapped_column, object_session, relationship

from plugin.core.records import RecordEnvelope
from plugin.database.tables.base import Base, ValidatedJson, get_utc_now
from plugin.database.tables.studies import Conclusion, Study


class Report(Base):
    """One version of a study's result."""

    __tablename__ = "reports"
    __table_args__ = (UniqueConstraint("study_id", "version"),)

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    version: Mapped[int]
    conclusion_id: Mapped[int] = mapped_column(ForeignKey("conclusions.id"))
    review_id: Mapped[int | None] = mapped_column(ForeignKey("reviews.id"))
    signed_by: Mapped[str | None]
    created_at: Mapped[datetime]
    queued: Mapped[bool] = mapped_column(default=False)
    obsolete: Mapped[bool] = mapped_column(default=False)
    """Its patient details or images have proved wrong, so it is never sent again."""
    missing_types: Mapped[list[str]] = mapped_column("missing_kinds", default=list)
    """The ResultType values whose objects could not be built."""

    study: Mapped[Study] = relationship(back_populates="reports")
    conclusion: Mapped[Conclusion] = relationship()
    objects: Mapped[list[ResultObject]] = relationship(
        back_populates="report", order_by="ResultObject.id"
    )


class ResultObject(Base):
    """An object in the spool that Antrum created for a report."""

    __tablename__ = "result_objects"

    report_id: Mapped[int] = mapped_column(ForeignKey("reports.id"), index=True)
    object_type: Mapped[str] = mapped_column("kind")
    """One of the types in `plugin.core.result_types`."""
    class_uid: Mapped[str]
    series_uid: Mapped[str]
    uid: Mapped[str] = mapped_column(unique=True)
    file: Mapped[str] = mapped_column(index=True)
    sha256: Mapped[str]
    file_removed: Mapped[bool] = mapped_column(default=False)
    """Whether retention has removed the file, because it shows frames."""

    report: Mapped[Report] = relationship(back_populates="objects")
    deliveries: Mapped[list[Delivery]] = relationship(
        back_populates="object", order_by="Delivery.id"
    )


class DeliveryState(StrEnum):
    """The progress of a delivery."""

    PENDING = "pending"
    STORED = "stored"
    """Accepted, and waiting for storage commitment."""
    DELIVERED = "delivered"
    CANCELLED = "cancelled"


class Delivery(Base):
    """The outbox: one object for one destination."""

    __tablename__ = "deliveries"
    __table_args__ = (
        UniqueConstraint("object_id", "destination"),
        Index(None, "destination", "due_at"),
        Index(None, "state"),
    )

    object_id: Mapped[int] = mapped_column(ForeignKey("result_objects.id"))
    destination: Mapped[str]
    state: Mapped[DeliveryState] = mapped_column(default=DeliveryState.PENDING)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    due_at: Mapped[datetime | None] = mapped_column(default=get_utc_now)
    """The time of the next attempt, or None once the delivery is finished."""
    attempted_at: Mapped[datetime | None]
    """The time of the last attempt."""
    after_id: Mapped[int | None] = mapped_column(ForeignKey("deliveries.id"))
    """For a rejection note, the delivery of the replacement, which must complete first."""
    failure_count: Mapped[int] = mapped_column("failures", default=0)
    response: Mapped[str] = mapped_column("answer", default="")
    stored_at: Mapped[datetime | None]
    transaction_uid: Mapped[str | None] = mapped_column(index=True)
    maybe_stored: Mapped[bool] = mapped_column(default=False)
    """Whether it was sent without a status in response, so that the destination may have it."""
    withdrawn: Mapped[bool] = mapped_column(default=False)
    """Whether a withdrawal task has processed it."""
    task_id: Mapped[int | None] = mapped_column(index=True)
    """The withdrawal task that this notice or note belongs to."""
    envelope: Mapped[RecordEnvelope | None] = mapped_column(ValidatedJson(RecordEnvelope))
    """How it was last addressed, if the destination is a patient record system."""

    object: Mapped[ResultObject] = relationship(back_populates="deliveries")


class SupersededCommitment(Base):
    """An earlier storage commitment request of an unfinished delivery, which may yet succeed."""

    __tablename__ = "superseded_commitments"

    delivery_id: Mapped[int] = mapped_column(ForeignKey("deliveries.id"), index=True)
    transaction_uid: Mapped[str] = mapped_column(index=True)


class KnownDestination(Base):
    """A destination as it was last configured, so that a changed key can be recognised."""

    __tablename__ = "destinations"

    key: Mapped[str] = mapped_column(unique=True)
    endpoint: Mapped[str]
    retry_count: Mapped[int] = mapped_column(default=0)
    """Counts requests to retry, so that a worker in another process notices one."""


class ArchivedStudy(Base):
    """A study and its patient, as listed by a destination in response to a query."""

    __tablename__ = "archived_studies"
    __table_args__ = (UniqueConstraint("study_id", "destination"),)

    destination: Mapped[str]
    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    patient_study_attributes: Mapped[dict[str, str]] = mapped_column("subject")
    """The attributes in the destination's query response."""
    needs_check: Mapped[bool] = mapped_column(default=False, index=True)
    """Whether to query for the results, which may be lost because the study was sent again."""

    study: Mapped[Study] = relationship()


class TaskType(StrEnum):
    """The reason for a task."""

    WITHDRAWAL = "withdrawal"
    """The destination may hold results that are wrong."""
    REMOVED_STUDY = "removed study"
    """Results were not sent, because the destination no longer has the study as Antrum knows it."""
    COPIED_RESULTS = "copied results"
    """The destination may have copied another study's results into this withdrawn one."""
    UNCONFIRMED_PATIENT = "unconfirmed patient"
    """A result was not sent to a record destination. `Task.error_message` states why."""


class Task(Base):
    """A repair task at a destination. The status page lists it until it is closed."""

    __tablename__ = "tasks"

    task_type: Mapped[TaskType]
    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    destination: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    due_at: Mapped[datetime | None]
    """The time of the next automatic attempt."""
    failure_count: Mapped[int] = mapped_column("failures", default=0)
    error_message: Mapped[str] = mapped_column(default="")
    manual: Mapped[bool] = mapped_column(default=False)
    """Whether an administrator must act."""
    closed_at: Mapped[datetime | None] = mapped_column(index=True)

    study: Mapped[Study] = relationship()


def get_deliveries(study: Study) -> list[Delivery]:
    """Return the deliveries of all the study's objects, in order of object creation."""
    query = select(Delivery).join(ResultObject).join(Report).where(Report.study_id == study.id)
    session = object_session(study)
    assert session
    query = query.options(contains_eager(Delivery.object))
    return list(session.scalars(query.order_by(ResultObject.id, Delivery.id)))
