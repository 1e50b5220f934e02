"""Received studies and images, the model's results for them, and identity conflicts."""

import random
import statistics
from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from sqlalchemy import BigInteger, ForeignKey, Index, Text, text
from sqlalchemy.orm import Mapped, mapped_column, relationship, validates

from monai_bundle.core.anatomy import FrameClassification, Site
from monai_bundle.core.results import FrameResult, Outcome, SiteResult
from monai_bundle.inference.scope import Scope
from plugin.core.events import Principal, PrincipalType
from plugin.database.tables.base import Base, ValidatedJson, get_utc_now

if TYPE_CHECKING:
    from plugin.database.tables.results import Report
    from plugin.database.tables.reviews import Review


class StudyState(StrEnum):
    """A study's stage in the pipeline."""

    RECEIVING = "receiving"
    COLLECTED = "collected"
    """Its inactivity timeout has expired, but no model is active."""
    SKIPPED = "skipped"
    """Not recognised as a gastroscopy."""
    REPORTED = "reported"
    WITHDRAWN = "withdrawn"
    """See WithdrawalCause."""


class WithdrawalCause(StrEnum):
    """The reason why a study was withdrawn."""

    WRONG_PATIENT = "wrong patient"
    """An administrator's decision, which only another decision reverses."""
    NO_IMAGES = "no images"
    """All its images were rejected, or moved to another study."""
    ERASED = "erased"
    """Its patient was erased. The empty row stays, so that no other study gets its ID."""


class StudyStatus(StrEnum):
    """The status shown to users, derived by `plugin.database.status`."""

    RECEIVING = "receiving"
    COLLECTED = "collected"
    REPORTED = "reported"
    DELIVERED = "delivered"
    FAILED = "failed"
    REVIEWED = "reviewed"
    REOPENED = "reopened"
    HELD = "held"
    SKIPPED = "skipped"
    WITHDRAWN = "withdrawn"


class Study(Base):
    """One study UID under one patient."""

    __tablename__ = "studies"
    __table_args__ = (
        Index(None, "urgency", "id"),
        Index(None, "status", "urgency", "id"),
        Index(None, "outcome", "urgency", "id"),
    )

    uid: Mapped[str] = mapped_column(index=True)
    patient_id: Mapped[str] = mapped_column(index=True)
    patient_study_attributes: Mapped[dict[str, str]] = mapped_column("subject")
    endoscopists: Mapped[str] = mapped_column(default="", index=True)
    """The names that its images state, one on each line. No part of its identity or results."""
    state: Mapped[StudyState] = mapped_column(default=StudyState.RECEIVING, index=True)
    note: Mapped[str] = mapped_column(default="")
    """Why it was skipped, or why its report failed."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
    due_at: Mapped[datetime | None] = mapped_column(index=True)
    revision: Mapped[int] = mapped_column(default=0)
    """Counts changes, so that a report built on an older state is dropped."""
    send_next_report: Mapped[bool] = mapped_column(default=False)
    held: Mapped[bool] = mapped_column(default=False)
    signed: Mapped[bool] = mapped_column(default=False)
    """Whether it has ever been signed. If so, no automatic result is sent for it."""
    reopened: Mapped[bool] = mapped_column(default=False)
    """Its images or patient details have changed since its review."""
    content_revision: Mapped[int] = mapped_column(default=0)
    """Counts changes to its images and patient details."""
    signature_outdated: Mapped[bool] = mapped_column(default=False)
    """Its content or a review has changed since the last signature."""
    disputed: Mapped[bool] = mapped_column(default=False)
    """Its reviewers disagree, and no signature has settled that."""
    withdrawal_cause: Mapped[WithdrawalCause | None]
    successor_id: Mapped[int | None] = mapped_column(index=True)
    """For a withdrawn study, the study that replaces it."""
    # The latest of each; of reviews, the latest with an outcome, or the signed one.
    # No foreign keys, because those tables refer to this one.
    conclusion_id: Mapped[int | None]
    review_id: Mapped[int | None] = mapped_column(index=True)
    # Derived by plugin/database/status.py, so that the worklist needs only an index.
    status: Mapped[StudyStatus] = mapped_column(default=StudyStatus.RECEIVING)
    outcome: Mapped[Outcome | None]
    priority: Mapped[float] = mapped_column("urgency", default=0)

    images: Mapped[list[Image]] = relationship(back_populates="study", order_by="Image.id")
    reports: Mapped[list[Report]] = relationship(back_populates="study", order_by="Report.version")
    conclusion: Mapped[Conclusion | None] = relationship(
        primaryjoin="foreign(Study.conclusion_id) == Conclusion.id"
    )
    review: Mapped[Review | None] = relationship(
        primaryjoin="foreign(Study.review_id) == Review.id"
    )

    def reopen(self, due_at: datetime) -> None:
        """Return the study to RECEIVING, to be concluded at `due_at`."""
        self.state, self.due_at, self.note = StudyState.RECEIVING, due_at, ""
        self.revision += 1

    def mark_content_changed(self, due_at: datetime) -> None:
        """Conclude the study again at `due_at`. Earlier reviews and signatures do not cover it."""
        self.reopen(due_at)
        self.content_revision += 1
        self.reopened, self.signature_outdated = self.review_id is not None, self.signed
        self.withdrawal_cause = self.successor_id = None

    @property
    def has_current_signature(self) -> bool:
        return self.signed and not self.signature_outdated


class SearchTerm(Base):
    """A spelling by which a study is found. See `plugin.core.spellings`."""

    __tablename__ = "search_terms"
    __table_args__ = (Index(None, "term", "study_id", unique=True),)

    # In byte order, so that a prefix is a range.
    term: Mapped[str] = mapped_column(Text().with_variant(Text(collation="C"), "postgresql"))
    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)


class RoutingDecision(StrEnum):
    """The classification of an image by its attributes and the routing rules."""

    GASTROSCOPY = "gastroscopy"
    UNSTATED = "unstated"
    OTHER_ORGAN = "other organ"
    IGNORED = "ignored"


class ImageState(StrEnum):
    """An image's stage in the pipeline."""

    COMPARING = "comparing"
    """Awaiting comparison with a stored image that has the same instance UID."""
    WAITING = "waiting"
    SCORED = "scored"
    EXCLUDED = "excluded"
    """Excluded by routing."""
    DUPLICATE = "duplicate"
    """A resend of another image of its study. Its patient details may be a correction."""
    DISCARDED = "discarded"
    """Discarded by the resolution of an identity conflict."""
    REJECTED = "rejected"
    """Rejected by an IOCM note."""


CURRENT_STATES = (ImageState.WAITING, ImageState.SCORED, ImageState.EXCLUDED)
"""The states of the images that make up a study."""

QUEUE_CONDITION = "file IS NOT NULL AND state IN ('waiting', 'scored')"
"""The predicate of the labelling queue's partial indexes. A query must repeat it literally."""


def generate_shuffle_key() -> int:
    """Return a random non-negative 32-bit integer."""
    return random.getrandbits(31)


def _build_queue_index(*columns: str) -> Index:
    condition = text(QUEUE_CONDITION)
    name = f"ix_images_queue_{'_'.join(columns)}"
    return Index(name, "labelled", *columns, sqlite_where=condition, postgresql_where=condition)


class Image(Base):
    """A received DICOM instance, with one or more frames."""

    __tablename__ = "images"
    __table_args__ = (
        Index(None, "state", "backfilled", "id"),
        Index(None, "study_id", "state"),
        _build_queue_index("doubt"),
        _build_queue_index("shuffle_key"),
        _build_queue_index("site", "shuffle_key"),
        Index(None, "identifying", "state", "id"),
    )

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    class_uid: Mapped[str]
    series_uid: Mapped[str]
    uid: Mapped[str] = mapped_column(index=True)
    series_number: Mapped[int | None]
    instance_number: Mapped[int | None]
    frame_count: Mapped[int] = mapped_column("frames")
    rows: Mapped[int]
    columns: Mapped[int]
    patient_study_attributes: Mapped[dict[str, str]] = mapped_column("subject")
    endoscopists: Mapped[list[str]] = mapped_column(default=list)
    file: Mapped[str | None] = mapped_column(index=True)
    """None once retention has removed it, and for a duplicate."""
    sha256: Mapped[str]
    size: Mapped[int] = mapped_column(BigInteger)
    calling_ae_title: Mapped[str] = mapped_column("caller")
    received_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    backfilled: Mapped[bool]
    send_results: Mapped[bool] = mapped_column("wants_report")
    route: Mapped[RoutingDecision]
    state: Mapped[ImageState]
    service: Mapped[str | None]
    """The service that ingested it, and that scores it while its heartbeat continues."""
    crash_count: Mapped[int] = mapped_column("crashes", default=0)
    retry_count: Mapped[int] = mapped_column(default=0)
    retry_at: Mapped[datetime | None]
    """The time of the next attempt, after a temporary failure to compare, fingerprint or score."""
    original_id: Mapped[int | None]
    """For a duplicate, the image that it repeats."""
    # Its fingerprint. `identifying` is None until that has been tried.
    identifying: Mapped[bool | None]
    pixel_digest: Mapped[str | None] = mapped_column(index=True)
    frame_digests: Mapped[dict[str, str]] = mapped_column(default=dict)
    classifications: Mapped[dict[int, FrameClassification]] = mapped_column(
        ValidatedJson(dict[int, FrameClassification]), default=dict
    )
    """By frame number. Each site is of the frame alone, until it is resolved within its study."""
    site: Mapped[Site | None]
    """The most frequent site in `classifications`, for site-balanced sampling."""
    shuffle_key: Mapped[int] = mapped_column(default=generate_shuffle_key)
    """Its position in the order of random sampling."""
    required_model_hash: Mapped[str | None] = mapped_column("score_with")
    """The hash of the model that its study needs, where that may not be the active one."""
    uncertainty: Mapped[float] = mapped_column("doubt", default=0)
    """From 1 for a probability of 50% to 0 for certainty; -1 if no frame was assessed."""
    labelled: Mapped[bool] = mapped_column(default=False)
    """Whether it has a label of its own, or is covered by its study's review."""
    assessment_id: Mapped[int | None] = mapped_column(ForeignKey("assessments.id"))

    study: Mapped[Study] = relationship(back_populates="images")
    assessment: Mapped[Assessment | None] = relationship()

    @validates("classifications")
    def _update_site(
        self, _: str, classifications: dict[int, FrameClassification]
    ) -> dict[int, FrameClassification]:
        sites = [classification.site for classification in classifications.values()]
        self.site = statistics.mode(sites) if sites else None
        return classifications

    @property
    def results(self) -> list[FrameResult]:
        """The result for each scored frame, with its stored site. Empty until it is scored."""
        return self.assessment.compute_results(self.classifications) if self.assessment else []

    @property
    def readable(self) -> bool:
        """False if scoring has found the file missing, damaged or undecodable."""
        return self.assessment is None or all(each.readable for each in self.assessment.raw_results)

    @property
    def initial_state(self) -> ImageState:
        """The state in which the image enters its study, according to its routing."""
        is_analysed = self.route in (RoutingDecision.GASTROSCOPY, RoutingDecision.UNSTATED)
        return ImageState.WAITING if is_analysed else ImageState.EXCLUDED

    @property
    def sender(self) -> Principal:
        return Principal(PrincipalType.SENDER, self.calling_ae_title)


class Assessment(Base):
    """One model's frame results for one image. The image refers to the latest; all are kept."""

    __tablename__ = "assessments"

    instance_uid: Mapped[str] = mapped_column(index=True)
    model_hash: Mapped[str]
    frames: Mapped[list[dict[str, Any]]]
    scope: Mapped[Scope | None] = mapped_column(ValidatedJson(Scope))
    """The model's scope, or None if release 0.1.0 scored the image, without a scope."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)

    @property
    def raw_results(self) -> list[FrameResult]:
        """The results before `scope` is applied, so a frame out of scope may have a probability."""
        return [FrameResult.model_validate(frame) for frame in self.frames]

    def compute_results(
        self, classifications: Mapping[int, FrameClassification]
    ) -> list[FrameResult]:
        """Return the results within `scope`, given `classifications` by frame number."""
        if self.scope is None:
            return self.raw_results
        return [self.scope.apply(raw, classifications.get(raw.frame)) for raw in self.raw_results]


class Conclusion(Base):
    """One model's result for a study, with the fields of StudyResult."""

    __tablename__ = "conclusions"

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    outcome: Mapped[Outcome]
    probability: Mapped[float | None]
    assessed: Mapped[int]
    frames: Mapped[int]
    out_of_scope: Mapped[int] = mapped_column(default=0)
    sites: Mapped[dict[Site, SiteResult]] = mapped_column(
        ValidatedJson(dict[Site, SiteResult]), default=dict
    )
    antrum_missing: Mapped[bool] = mapped_column(default=False)
    model_hash: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class IdentityConflict(Base):
    """A conflict between two studies, or within one. `second` is the side that arrived last.

    If images are named, the conflict is about all that the sides share, and these are one pair.
    Otherwise it is about the whole study.
    """

    __tablename__ = "holds"

    reason: Mapped[str]
    first_study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    second_study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    first_image_id: Mapped[int | None] = mapped_column(ForeignKey("images.id"))
    second_image_id: Mapped[int | None] = mapped_column(ForeignKey("images.id"))
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    resolution: Mapped[str | None] = mapped_column("kept", index=True)
    """None while it is open."""
    decision: Mapped[str | None]
    """The side to keep, while images that it may concern are still being compared."""
    decided_by: Mapped[str | None]
    last_image_id: Mapped[int | None]
    """The newest image in the database when the conflict was closed."""
    update_id: Mapped[int | None]
    """For a conflict between a study and an ADT message, the PatientUpdate: the second side."""
    swap_count: Mapped[int] = mapped_column(default=0)
    """The number of times that its sides have been swapped."""
    listed_swap_count: Mapped[int | None]
    """The `swap_count` when `antrum holds list` last showed it."""

    first_study: Mapped[Study] = relationship(foreign_keys=first_study_id)
    second_study: Mapped[Study] = relationship(foreign_keys=second_study_id)
    first_image: Mapped[Image | None] = relationship(foreign_keys=first_image_id)
    second_image: Mapped[Image | None] = relationship(foreign_keys=second_image_id)


class RetrievalRequest(Base):
    """Tells the listener that this image, when it comes, is a backfill's C-MOVE."""

    __tablename__ = "fetches"

    instance_uid: Mapped[str] = mapped_column(index=True)
    study_uid: Mapped[str] = mapped_column(default="", index=True)
    send_results: Mapped[bool] = mapped_column("wants_report")
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class RejectedInstance(Base):
    """An instance that an IOCM note rejected. It is also rejected if it arrives after the note."""

    __tablename__ = "rejected_instances"

    instance_uid: Mapped[str] = mapped_column(index=True)
    patient_study_attributes: Mapped[dict[str, str]] = mapped_column("subject")
    """The patient that it does not belong to. Empty if it is rejected for every patient."""
