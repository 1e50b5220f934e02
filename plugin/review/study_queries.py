"""Studies as the HTTP API lists and shows them."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, Field
from sqlalchemy import Select, select

from monai_bundle.core.results import Outcome
from plugin.audit.access import AccessAuditor, record_listing
from plugin.core.annotations import StudyAnnotation
from plugin.core.events import Principal
from plugin.database.search import build_search_condition
from plugin.database.tables import Conclusion, Review, Study, StudyStatus
from plugin.registry import get_current_finding
from plugin.review import consensus
from plugin.review.reviews import get_annotation, get_study
from plugin.review.worklist import StudySummary, list_recent_studies, summarise_studies
from plugin.review.worklist_query import ArrivalDate, build_arrival_conditions
from plugin.storage.installation import Installation

_Identifier = Annotated[str | None, Field(min_length=1, max_length=200, pattern=r"^[^\x00]*$")]


class StudyFilters(BaseModel):
    """The query parameters of the list of studies. Identifiers match exactly."""

    limit: int = Field(default=50, ge=1, le=500)
    before: int | None = Field(default=None, ge=0, lt=2**31, description="Only lower study IDs.")
    accession: _Identifier = None
    patient_id: _Identifier = None
    study_uid: _Identifier = None
    state: StudyStatus | None = None
    outcome: Outcome | None = Field(default=None, description="The model's outcome.")
    reviewed_outcome: Outcome | None = None
    signed: bool | None = None
    since: ArrivalDate = None
    until: ArrivalDate = None

    def build_query(self) -> Select[Study]:
        """Return the query for the studies that match every filter that is set."""
        query = select(Study).where(*build_arrival_conditions(self.since, self.until))
        for column, value in (
            (Study.patient_id, self.patient_id),
            (Study.uid, self.study_uid),
            (Study.status, self.state),
            (Study.signed & ~Study.signature_outdated, self.signed),
        ):
            if value is not None:
                query = query.where(column == value)
        if self.before is not None:
            query = query.where(Study.id < self.before)
        if self.accession:  # the search terms are its only index
            stored_number = Study.patient_study_attributes["AccessionNumber"].as_string()
            query = query.where(
                build_search_condition(self.accession), stored_number == self.accession
            )
        if self.outcome:
            query = query.where(Study.conclusion.has(Conclusion.outcome == self.outcome))
        if self.reviewed_outcome:
            query = query.where(Study.review.has(Review.outcome == self.reviewed_outcome))
        return query


class ReviewSummary(StudyAnnotation, frozen=True):
    """One reviewer's latest review of a study."""

    reviewer: str
    created_at: datetime
    blind: bool
    """Whether the reviewer had not been shown the model's answer."""

    @classmethod
    def from_review(cls, review: Review) -> ReviewSummary:
        return cls(
            **dict(get_annotation(review)),
            reviewer=review.reviewer,
            created_at=review.created_at,
            blind=not review.prediction_visible,
        )


class ReviewedStudy(StudySummary):
    """A study with its reviews."""

    model: str | None
    """The hash of the model that concluded it."""
    review: ReviewSummary | None
    """The signed review, or else the latest one with a conclusion, or else imported pathology."""
    reviews: list[ReviewSummary]
    """Each reviewer's latest."""


def read_studies(
    installation: Installation, principal: Principal, filters: StudyFilters
) -> list[StudySummary]:
    """Return the newest studies that match `filters`, and record the listing."""
    with installation.database.begin_read() as session:
        studies = list_recent_studies(session, filters.limit, filters.build_query())
    record_listing(installation, principal, (study.id for study in studies))
    return studies


def read_study(
    installation: Installation, auditor: AccessAuditor, principal: Principal, study_id: int
) -> ReviewedStudy:
    """Return one study with its reviews, and record the view."""
    with installation.database.begin_read() as session:
        study = get_study(session, study_id)
        finding = get_current_finding(installation, session).label
        reviews = consensus.get_latest_reviews(session, study, finding).values()
        result = ReviewedStudy(
            **dict(summarise_studies(session, [study])[0]),
            model=study.conclusion.model_hash if study.conclusion else None,
            review=ReviewSummary.from_review(study.review) if study.review else None,
            reviews=[ReviewSummary.from_review(review) for review in reviews],
        )
    auditor.record_view(principal, study, "summary", prediction_visible=result.model is not None)
    return result
