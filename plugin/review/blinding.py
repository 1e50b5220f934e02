"""A study's note and status for a blind reviewer, which depend on no one else's answer."""

from typing import Any, Final, Literal

from sqlalchemy import ColumnElement, ScalarSelect, case, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from plugin.core.skip_reasons import SkipReason
from plugin.database.tables import Review, Study, StudyState, StudyStatus, User

type VisibleStatus = StudyStatus | Literal["unreviewed"]

UNREVIEWED: Final = "unreviewed"
"""Replaces each status that depends on the model's result, its delivery or a colleague's review."""

BLIND_STATUSES: tuple[VisibleStatus, ...] = (
    UNREVIEWED,
    StudyStatus.REOPENED,
    StudyStatus.REVIEWED,
    StudyStatus.RECEIVING,
    StudyStatus.HELD,
    StudyStatus.SKIPPED,
    StudyStatus.WITHDRAWN,
)

# These follow from the attributes and the frames' sites, which a blind reviewer sees. Any other
# note may state the model's outcome, or name a result object that only some outcomes have.
_BLIND_NOTES = (SkipReason.OTHER_ORGAN, SkipReason.EXCLUDED, SkipReason.COLONOSCOPY)


def get_visible_note(study: Study, user: User) -> str:
    """Return the study's note, or "" if `user` is blind and it could reveal the model's answer."""
    return study.note if not user.blind or study.note in _BLIND_NOTES else ""


def get_visible_status(session: Session, study: Study, user: User) -> VisibleStatus:
    """Return the study's status as `user` may see it."""
    query = select(build_visible_status(user)).where(Study.id == study.id)
    status: VisibleStatus = session.scalars(query).one()
    return status


def build_visible_status(user: User) -> ColumnElement[Any]:
    """Return the SQL expression for a study's status as `user` may see it."""
    if not user.blind:
        return Study.status.expression
    is_skipped = (Study.state == StudyState.SKIPPED) & Study.note.in_(_BLIND_NOTES)
    reviewed_revision = select_own_review(user, Review.content_revision)
    return case(
        (Study.held, StudyStatus.HELD.value),
        (Study.state == StudyState.RECEIVING, StudyStatus.RECEIVING.value),
        (Study.state == StudyState.WITHDRAWN, StudyStatus.WITHDRAWN.value),
        (is_skipped, StudyStatus.SKIPPED.value),
        (select_own_review(user, Review.outcome).is_(None), UNREVIEWED),
        (reviewed_revision == Study.content_revision, StudyStatus.REVIEWED.value),
        else_=StudyStatus.REOPENED.value,
    )


def select_own_review[T](user: User, column: InstrumentedAttribute[T]) -> ScalarSelect[T]:
    """Return a subquery for `column` of the latest review by `user` of the outer query's study."""
    query = select(column).where(Review.study_id == Study.id, Review.reviewer == user.name)
    return query.order_by(Review.id.desc()).limit(1).correlate(Study).scalar_subquery()
