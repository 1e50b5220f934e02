"""Lists of studies, for the worklist, the API and `antrum status`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session, joinedload

from monai_bundle.core.anatomy import Site
from monai_bundle.core.results import Outcome, SiteResult
from monai_bundle.inference.manifest import Bundle
from plugin.audit.access import record_listing
from plugin.core.text import normalise_date
from plugin.database.queries import IS_NOT_ERASED
from plugin.database.tables import (
    CURRENT_STATES,
    Delivery,
    Image,
    Report,
    ResultObject,
    Review,
    Study,
    StudyStatus,
    User,
)
from plugin.registry import get_active_bundle
from plugin.review.blinding import (
    VisibleStatus,
    build_visible_status,
    get_visible_note,
    select_own_review,
)
from plugin.review.worklist_query import WorklistFilters, select_studies
from plugin.storage.installation import Installation

PAGE_SIZE = 50
_UNBLINDED_FIELDS = {
    "note",
    "outcome",
    "probability",
    "reviewed_outcome",
    "reviewer",
    "signed",
    "disputed",
}


class StudySummary(BaseModel):
    """One row of a list of studies. The field names are those of the API."""

    id: int
    study_uid: str
    patient_id: str
    patient_name: str
    accession_number: str
    received_at: datetime
    images: int
    state: StudyStatus
    note: str
    version: int | None
    outcome: Outcome | None
    """The model's outcome."""
    probability: float | None
    sites: dict[Site, SiteResult]
    """The model's result for each site."""
    reviewed_outcome: Outcome | None
    reviewer: str | None
    signed: bool
    """Whether a signature covers the study and its reviews as they are now."""
    disputed: bool


@dataclass(frozen=True, kw_only=True)
class WorklistRow:
    """A study as one user may see it in the worklist. Dates are YYYYMMDD, or as received."""

    id: int
    patient_name: str
    patient_id: str
    birth_date: str
    accession_number: str
    exam_date: str
    endoscopists: list[str]
    received_at: datetime
    image_count: int
    status: VisibleStatus
    note: str
    reviewed_outcome: Outcome | None
    """For a blind user, that of their own review. The other fields keep their defaults."""
    outcome: Outcome | None = None
    probability: float | None = None
    reviewer: str | None = None
    signed: bool = False
    disputed: bool = False


@dataclass(frozen=True)
class WorklistPage:
    """One page of the worklist."""

    rows: list[WorklistRow]
    number: int
    """Counted from 1. It is the last page if the requested one is past the end."""
    page_count: int
    total_count: int
    """The number of matching studies on all pages."""
    has_any_study: bool
    active_bundle: Bundle | None

    @property
    def offset(self) -> int:
        return (self.number - 1) * PAGE_SIZE


def list_recent_studies(
    session: Session, limit: int, query: Select[Study] | None = None
) -> list[StudySummary]:
    """Return the newest `limit` studies of `query`, by default of all, newest first."""
    query = (select(Study) if query is None else query).where(IS_NOT_ERASED)
    studies = _load_studies(session, query.order_by(Study.id.desc()).limit(limit))
    return summarise_studies(session, studies)


def read_worklist_page(
    installation: Installation, user: User, filters: WorklistFilters
) -> WorklistPage:
    """Return the page of the worklist that `filters` selects for `user`, and record the listing."""
    with installation.database.begin_read() as session:
        query = select_studies(session, filters, user)
        count_query = query.order_by(None).with_only_columns(func.count(Study.id))
        total_count = session.scalars(count_query).one()
        page_count = max(1, math.ceil(total_count / PAGE_SIZE))
        number = min(filters.page, page_count)
        studies = _load_studies(session, query.offset((number - 1) * PAGE_SIZE).limit(PAGE_SIZE))
        page = WorklistPage(
            rows=_build_rows(session, studies, user),
            number=number,
            page_count=page_count,
            total_count=total_count,
            has_any_study=session.scalar(select(Study.id).limit(1)) is not None,
            active_bundle=get_active_bundle(installation, session),
        )
    record_listing(installation, user.principal, (row.id for row in page.rows))
    return page


def _load_studies(session: Session, query: Select[Study]) -> Sequence[Study]:
    options = joinedload(Study.conclusion), joinedload(Study.review)
    return session.scalars(query.options(*options)).all()


def _build_rows(session: Session, studies: Sequence[Study], user: User) -> list[WorklistRow]:
    own_query = select(
        Study.id, build_visible_status(user), select_own_review(user, Review.outcome)
    ).where(Study.id.in_([study.id for study in studies]))
    own_values = {
        study_id: (status, outcome) for study_id, status, outcome in session.execute(own_query)
    }
    rows = []
    for study, summary in zip(studies, summarise_studies(session, studies), strict=True):
        attributes, (status, own_outcome) = study.patient_study_attributes, own_values[study.id]
        answers = summary.model_dump(include=_UNBLINDED_FIELDS)
        if user.blind:
            answers = {"note": get_visible_note(study, user), "reviewed_outcome": own_outcome}
        birth_date, exam_date = attributes["PatientBirthDate"], attributes["StudyDate"]
        rows.append(
            WorklistRow(
                id=study.id,
                patient_name=summary.patient_name,
                patient_id=study.patient_id,
                birth_date=normalise_date(birth_date) or birth_date,
                accession_number=summary.accession_number,
                exam_date=normalise_date(exam_date) or exam_date,
                endoscopists=study.endoscopists.splitlines(),
                received_at=study.created_at,
                image_count=summary.images,
                status=status,
                **answers,
            )
        )
    return rows


def summarise_studies(session: Session, studies: Sequence[Study]) -> list[StudySummary]:
    count_query = select(Image.study_id, func.count()).where(
        Image.study_id.in_([study.id for study in studies]), Image.state.in_(CURRENT_STATES)
    )
    image_counts = dict(session.execute(count_query.group_by(Image.study_id)).all())
    version_query = select(Report.study_id, func.max(Report.version)).where(
        Report.study_id.in_(image_counts)
    )
    versions = dict(session.execute(version_query.group_by(Report.study_id)).all())
    notes = _build_delivery_notes(session, studies)
    return [
        StudySummary(
            id=study.id,
            study_uid=study.uid,
            patient_id=study.patient_id,
            patient_name=study.patient_study_attributes["PatientName"],
            accession_number=study.patient_study_attributes["AccessionNumber"],
            received_at=study.created_at,
            images=image_counts.get(study.id, 0),
            state=study.status,
            note=study.note or notes.get(study.id, ""),
            version=versions.get(study.id),
            outcome=study.conclusion.outcome if study.conclusion else None,
            probability=study.conclusion.probability if study.conclusion else None,
            sites=study.conclusion.sites if study.conclusion else {},
            reviewed_outcome=study.review.outcome if study.review else None,
            reviewer=study.review.reviewer if study.review else None,
            signed=study.has_current_signature,
            disputed=study.disputed,
        )
        for study in studies
    ]


def _build_delivery_notes(session: Session, studies: Sequence[Study]) -> dict[int, str]:
    """Return why each undelivered or held study is waiting, by study ID."""
    notes = {
        study.id: "not sent"
        for study in studies
        if study.status in (StudyStatus.REPORTED, StudyStatus.FAILED)
    }
    if notes:
        unfinished_query = (
            select(Report.study_id, Delivery.destination, Delivery.failure_count, Delivery.response)
            .select_from(Report)
            .join(ResultObject)
            .join(Delivery)
            .where(Report.study_id.in_(notes), Delivery.due_at.is_not(None))
        )
        for study_id, destination, failure_count, response in session.execute(
            unfinished_query.order_by(Delivery.failure_count)
        ):
            notes[study_id] = (
                f"{destination}: {response}" if failure_count else f"on its way to {destination}"
            )
    return notes | {
        study.id: "an administrator has to resolve it" for study in studies if study.held
    }
