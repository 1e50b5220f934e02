"""Model performance in use: agreement with reviewers and histology, and frame rejection rates."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date, timedelta

from sqlalchemy import case, func, select
from sqlalchemy.orm import Session

from monai_bundle.core.results import Outcome
from plugin.core.pathology import PATHOLOGY_REVIEWER
from plugin.database.tables import Conclusion, Review, Study, StudyState, get_utc_now

_DEFINITE_OUTCOMES = (Outcome.POSITIVE, Outcome.NEGATIVE)
_WEEK_COUNT = 12


@dataclass
class AgreementCounts:
    """Numbers of studies, by how the model's outcome compares with a reference outcome."""

    agreed: int = 0
    disagreed: int = 0
    undecided: int = 0
    """The model was indeterminate, or could not assess."""

    def add_studies(self, predicted: Outcome, reference: str | None, study_count: int) -> None:
        """Count `study_count` studies, unless `reference` is neither positive nor negative."""
        if reference not in _DEFINITE_OUTCOMES:
            return
        if predicted not in _DEFINITE_OUTCOMES:
            self.undecided += study_count
        elif predicted == reference:
            self.agreed += study_count
        else:
            self.disagreed += study_count


@dataclass
class Agreement:
    """One model's agreement with each type of reference.

    Blind reviews are counted separately, because a reviewer who has seen the model's prediction
    tends to agree with it.
    """

    unblinded: AgreementCounts = field(default_factory=AgreementCounts)
    blind: AgreementCounts = field(default_factory=AgreementCounts)
    histology: AgreementCounts = field(default_factory=AgreementCounts)


def compute_agreement(session: Session) -> dict[str, Agreement]:
    """Return the agreement by model hash. A missing key gives zero counts.

    Each reviewer's latest review of a study is compared with the model's conclusion at that time.
    A study's histology counts once. Pathology that was imported before the study was concluded is
    compared with the current conclusion.
    """
    imported_fallback = case((Review.reviewer == PATHOLOGY_REVIEWER, Study.conclusion_id))
    conclusion_id = func.coalesce(Review.conclusion_id, imported_fallback)
    latest_ids = select(func.max(Review.id)).group_by(Review.study_id, Review.reviewer)
    histology_review_ids = (
        select(func.max(Review.id))
        .join(Study, Study.id == Review.study_id)
        .where(Review.id.in_(latest_ids), Review.histology.is_not(None))
        .where(conclusion_id.is_not(None))
        .group_by(Review.study_id)
    )
    query = (
        select(Conclusion.model_hash, Conclusion.outcome, func.count())
        .select_from(Review)
        .join(Study, Study.id == Review.study_id)
        .join(Conclusion, Conclusion.id == conclusion_id)
        .where(Study.state != StudyState.WITHDRAWN)
        .group_by(Conclusion.model_hash, Conclusion.outcome)
    )
    by_model: dict[str, Agreement] = defaultdict(Agreement)
    group_columns = Review.outcome, Review.prediction_visible
    by_outcome = (
        query.where(Review.id.in_(latest_ids)).add_columns(*group_columns).group_by(*group_columns)
    )
    for model_hash, predicted, count, outcome, prediction_visible in session.execute(by_outcome):
        agreement = by_model[model_hash]
        counts = agreement.unblinded if prediction_visible else agreement.blind
        counts.add_studies(predicted, outcome, count)
    by_histology = query.where(Review.id.in_(histology_review_ids)).add_columns(Review.histology)
    for model_hash, predicted, count, histology in session.execute(
        by_histology.group_by(Review.histology)
    ):
        by_model[model_hash].histology.add_studies(predicted, histology, count)
    return by_model


@dataclass
class WeeklyRejections:
    """The frames in scope of the studies of one week, and how many the model rejected."""

    monday: date
    frame_count: int = 0
    rejected_count: int = 0


def count_rejections_by_week(session: Session) -> list[WeeklyRejections]:
    """Return the counts for the last 12 weeks in UTC, oldest first."""
    today = get_utc_now().date()
    mondays = [
        today - timedelta(today.weekday(), weeks=offset) for offset in reversed(range(_WEEK_COUNT))
    ]
    weeks = {monday: WeeklyRejections(monday) for monday in mondays}
    query = (
        select(Study.created_at, Conclusion.frames - Conclusion.out_of_scope, Conclusion.assessed)
        .join(Conclusion, Conclusion.id == Study.conclusion_id)
        .where(Study.created_at > get_utc_now() - timedelta(weeks=_WEEK_COUNT))
    )
    for received_at, frame_count, assessed_count in session.execute(query):
        if week := weeks.get(received_at.date() - timedelta(received_at.weekday())):
            week.frame_count += frame_count
            week.rejected_count += frame_count - assessed_count
    return list(weeks.values())
