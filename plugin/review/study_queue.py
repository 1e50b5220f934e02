"""The next study that a user reviews, and the studies that they have skipped."""

from datetime import timedelta

from sqlalchemy import ColumnElement, Select, delete, func, select
from sqlalchemy.orm import Session

from plugin.database.status import REVIEW_PRIORITY
from plugin.database.tables import Study, StudySkip, StudyStatus, User, get_utc_now
from plugin.review.blinding import UNREVIEWED, build_visible_status
from plugin.review.reviews import get_study
from plugin.review.worklist_query import WorklistFilters, build_reviewed_condition, select_studies
from plugin.storage.installation import Installation

SKIP_LIFETIME = timedelta(hours=10)


def find_next_study(
    installation: Installation, filters: WorklistFilters, user: User, excluded_id: int = 0
) -> int | None:
    """Return the ID of the first study that waits for `user` and is not skipped, or None."""
    with installation.database.begin_read() as session:
        query = _select_waiting_studies(session, filters, user)
        query = query.where(Study.id != excluded_id, ~_build_skipped_condition(user))
        return session.scalar(query.with_only_columns(Study.id).limit(1))


def count_skipped_studies(installation: Installation, filters: WorklistFilters, user: User) -> int:
    """Return how many matching studies that wait for `user` they have skipped."""
    with installation.database.begin_read() as session:
        query = _select_waiting_studies(session, filters, user).order_by(None)
        query = query.where(_build_skipped_condition(user))
        return session.scalars(query.with_only_columns(func.count(Study.id))).one()


def skip_study(installation: Installation, study_id: int, user: User) -> None:
    """Leave the study out of the queue of `user`. Raises NotFoundError for an unknown ID."""
    with installation.database.begin_write() as session:
        study, current_time = get_study(session, study_id), get_utc_now()
        is_repeated = (StudySkip.user_id == user.id) & (StudySkip.study_id == study.id)
        session.execute(
            delete(StudySkip).where(is_repeated | (StudySkip.expires_at <= current_time))
        )
        session.add(
            StudySkip(user_id=user.id, study_id=study.id, expires_at=current_time + SKIP_LIFETIME)
        )


def clear_skips(installation: Installation, user: User) -> None:
    """Return every study that `user` has skipped to their queue."""
    with installation.database.begin_write() as session:
        session.execute(delete(StudySkip).where(StudySkip.user_id == user.id))


def _select_waiting_studies(
    session: Session, filters: WorklistFilters, user: User
) -> Select[Study]:
    query = select_studies(session, filters, user)
    if user.blind:
        return query.where(build_visible_status(user).in_((UNREVIEWED, StudyStatus.REOPENED.value)))
    needs_other_user = Study.disputed & ~Study.signature_outdated & build_reviewed_condition(user)
    return query.where(Study.priority >= REVIEW_PRIORITY, Study.reopened | ~needs_other_user)


def _build_skipped_condition(user: User) -> ColumnElement[bool]:
    query = select(StudySkip.study_id).where(
        StudySkip.user_id == user.id, StudySkip.expires_at > get_utc_now()
    )
    return Study.id.in_(query)
