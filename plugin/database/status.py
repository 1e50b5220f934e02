"""A study's status, outcome and worklist priority, derived from its other rows."""

from collections.abc import Iterable

from sqlalchemy.orm import Session

from monai_bundle.core.results import FrameResult, Outcome
from plugin.database.tables import DeliveryState, Study, StudyState, StudyStatus, get_deliveries

REVIEW_PRIORITY = 1.0
"""A study with at least this priority waits for a reviewer."""


def update_status(session: Session, study: Study) -> None:
    """Have the study's derived columns updated, once, when the write transaction ends.

    Call it after changing the study's state, note, holds, reviews, reports or deliveries.
    """
    session.info.setdefault("changed_studies", set()).add(study)


def apply_status_updates(session: Session) -> None:
    """Derive the columns of each study that was passed to `update_status`."""
    for study in session.info.pop("changed_studies", ()):
        _update_derived_columns(study)


def _update_derived_columns(study: Study) -> None:
    study.status = derive_status(study)
    study.priority = _compute_priority(study)
    outcomes = (source.outcome for source in (study.review, study.conclusion) if source)
    study.outcome = next(filter(None, outcomes), None)


def compute_uncertainty(probability: float) -> float:
    """Return 1 for a probability of 0.5, falling linearly to 0 at probabilities 0 and 1."""
    return 1 - 2 * abs(probability - 0.5)


def compute_max_uncertainty(results: Iterable[FrameResult]) -> float:
    """Return the highest uncertainty of `results`, or -1 if none has a probability."""
    probabilities = (result.probability for result in results if result.probability is not None)
    return max(map(compute_uncertainty, probabilities), default=-1)


def derive_status(study: Study) -> StudyStatus:
    """Return the status that follows from the study's state, reviews, reports and deliveries."""
    if study.held:
        return StudyStatus.HELD
    if study.state is StudyState.RECEIVING:
        return StudyStatus.FAILED if study.note else StudyStatus.RECEIVING
    deliveries = get_deliveries(study)
    unfinished = [delivery for delivery in deliveries if delivery.due_at]
    if any(delivery.failure_count for delivery in unfinished):
        return StudyStatus.FAILED
    if study.state is StudyState.WITHDRAWN:
        return StudyStatus.WITHDRAWN
    if _needs_new_review(study):
        return StudyStatus.SKIPPED if study.state is StudyState.SKIPPED else StudyStatus.REOPENED
    if study.state is StudyState.REPORTED and study.reports[-1].missing_types:
        return StudyStatus.FAILED
    if _has_current_review(study) and not unfinished:
        return StudyStatus.REVIEWED
    if study.state is StudyState.REPORTED and not unfinished:
        latest_id = study.reports[-1].id
        states = {
            delivery.state for delivery in deliveries if delivery.object.report_id == latest_id
        }
        return (
            StudyStatus.DELIVERED if states == {DeliveryState.DELIVERED} else StudyStatus.REPORTED
        )
    return StudyStatus(study.state)


def _needs_new_review(study: Study) -> bool:
    return study.reopened or study.signature_outdated


def _has_current_review(study: Study) -> bool:
    return bool(study.review and study.review.outcome) and not _needs_new_review(study)


def _compute_priority(study: Study) -> float:
    """Rank reopened studies first, then disputed, indeterminate, positive, negative and the rest.

    Each class has its own integer, and a fraction of at most 0.5 orders the studies within it.
    """
    if study.held or study.state is StudyState.RECEIVING:
        return 0.5
    if study.state in (StudyState.SKIPPED, StudyState.WITHDRAWN):
        return 0
    if _needs_new_review(study):
        return REVIEW_PRIORITY + 5
    if study.disputed:
        return REVIEW_PRIORITY + 4
    if _has_current_review(study):
        return 0
    conclusion = study.conclusion
    if conclusion is None or conclusion.probability is None:
        return REVIEW_PRIORITY
    if conclusion.outcome is Outcome.POSITIVE:
        return REVIEW_PRIORITY + 2 + conclusion.probability / 2
    rank = 3 if conclusion.outcome is Outcome.INDETERMINATE else 1
    return REVIEW_PRIORITY + rank + compute_uncertainty(conclusion.probability) / 2
