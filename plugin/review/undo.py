"""Undoing a save. Rows are append-only, so the earlier review and labels are added again."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.annotations import FrameLabel
from plugin.core.errors import ConflictError, NotFoundError
from plugin.core.events import EventType
from plugin.database.status import update_status
from plugin.database.tables import Label, Review, Study, User
from plugin.review import consensus
from plugin.review.labels import FrameId, require_reviewable, save_label
from plugin.review.reviews import SavedRows, add_review, get_annotation, get_study
from plugin.storage.installation import Installation


def undo_save(installation: Installation, study_id: int, user: User, rows: SavedRows) -> None:
    """Restore the user's review and labels from before the save that added `rows`.

    Raise ConflictError if the user has saved again, or if the study has been signed since.
    """
    with installation.database.begin_write() as session:
        study = get_study(session, study_id)
        require_reviewable(study)
        if rows.review_id:
            _undo_review(session, study, user, rows.review_id)
        for label_id in rows.label_ids:
            _undo_label(session, study, user, label_id)
        update_status(session, study)


def _undo_review(session: Session, study: Study, user: User, review_id: int) -> None:
    undone, previous = _get_row_and_predecessor(session, Review, review_id, study, user)
    coverage = previous or undone
    review = Review(
        study_id=study.id,
        reviewer=user.name,
        finding=undone.finding,
        conclusion_id=coverage.conclusion_id,
        prediction_visible=coverage.prediction_visible,
        last_image_id=coverage.last_image_id,
        content_revision=coverage.content_revision,
        **dict(get_annotation(previous)),
    )
    reviews = consensus.get_latest_reviews(session, study, undone.finding) | {user.name: review}
    add_review(session, study, review, list(reviews.values()), EventType.REVIEW_UNDONE)


def _undo_label(session: Session, study: Study, user: User, label_id: int) -> None:
    undone, previous = _get_row_and_predecessor(session, Label, label_id, study, user)
    save_label(
        session,
        FrameId(undone.image_id, undone.frame),
        FrameLabel.model_validate(previous) if previous else FrameLabel(),
        reviewer=user.principal,
        finding=undone.finding,
        prediction_visible=(previous or undone).prediction_visible,
        event_type=EventType.FRAME_LABEL_UNDONE,
    )


def _get_row_and_predecessor[Row: Review | Label](
    session: Session, table: type[Row], row_id: int, study: Study, user: User
) -> tuple[Row, Row | None]:
    """Return the row, and the user's row that it replaced. Raise unless it can be undone."""
    query = select(table).filter_by(study_id=study.id, reviewer=user.name)
    row = session.scalar(query.filter_by(id=row_id))
    if row is None:
        raise NotFoundError("You have no such save in this study.")
    key_names = ("finding", "image_id", "frame") if table is Label else ("finding",)
    query = query.filter_by(**{name: getattr(row, name) for name in key_names})
    latest, *earlier = session.scalars(query.order_by(table.id.desc()).limit(2))
    if latest is not row:
        raise ConflictError("You have saved this study again, so that save was not undone.")
    signed_report = consensus.get_last_signed_report(study)
    if signed_report and (study.has_current_signature or signed_report.created_at > row.created_at):
        raise ConflictError("This study has been signed since, so that save was not undone.")
    return row, next(iter(earlier), None)
