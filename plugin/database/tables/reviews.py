"""Reviews and labels. Rows are append-only, and each reviewer's latest row is the current one."""

import secrets
from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column, relationship

from monai_bundle.core.anatomy import Site
from monai_bundle.core.results import Outcome
from monai_bundle.training.data.labelled_image import PSEUDONYM_DIGIT_COUNT, PSEUDONYM_PREFIX
from plugin.core.annotations import Histology, LabelClass
from plugin.database.tables.base import Base, get_utc_now
from plugin.database.tables.studies import Conclusion


class Review(Base):
    """One reviewer's annotation of a whole study."""

    __tablename__ = "reviews"

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    reviewer: Mapped[str]
    finding: Mapped[str]
    """The label of the finding under review, such as "atrophic"."""
    outcome: Mapped[Outcome | None]
    grade: Mapped[str]
    histology: Mapped[Histology | None]
    olga_stage: Mapped[str] = mapped_column(default="")
    olgim_stage: Mapped[str] = mapped_column(default="")
    metaplasia: Mapped[Histology | None]
    h_pylori: Mapped[Histology | None]
    comment: Mapped[str]
    conclusion_id: Mapped[int | None] = mapped_column(ForeignKey("conclusions.id"))
    """The model's conclusion at the time of the review."""
    prediction_visible: Mapped[bool] = mapped_column("saw_machine")
    last_image_id: Mapped[int]
    """The review does not cover images with a higher ID."""
    content_revision: Mapped[int] = mapped_column(default=0)
    """The study's `content_revision` that was shown to the reviewer."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)

    conclusion: Mapped[Conclusion | None] = relationship()


class Label(Base):
    """One reviewer's annotation of one frame."""

    __tablename__ = "labels"

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    image_id: Mapped[int] = mapped_column(ForeignKey("images.id"), index=True)
    frame: Mapped[int]
    reviewer: Mapped[str]
    finding: Mapped[str]
    mark: Mapped[LabelClass | None]
    site: Mapped[Site | None]
    """The reviewer's correction of the frame classifier's site."""
    regions: Mapped[list[dict[str, Any]]]
    prediction_visible: Mapped[bool] = mapped_column("saw_machine")
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class Lease(Base):
    """An image that one annotator has been given to label, or has skipped. These rows expire."""

    __tablename__ = "leases"

    image_id: Mapped[int] = mapped_column(index=True)
    holder: Mapped[str]
    """The name of a user or a token."""
    skipped: Mapped[bool]
    """If set, the image is withheld from the holder. Otherwise, from everyone else."""
    expires_at: Mapped[datetime]


def generate_pseudonym() -> str:
    return PSEUDONYM_PREFIX + secrets.token_hex(PSEUDONYM_DIGIT_COUNT // 2)


class Patient(Base):
    """A patient with a reviewed study."""

    __tablename__ = "patients"

    key: Mapped[str] = mapped_column(unique=True)
    held_out: Mapped[bool]
    """Whether the patient is excluded from training, so that models can be compared."""
    pseudonym: Mapped[str] = mapped_column(default=generate_pseudonym)
    """The patient's name in exports and in bundles. It is random, so only this row resolves it."""
