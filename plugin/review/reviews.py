"""Saving one reviewer's review. That sends nothing, and changes no other reviewer's."""

from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.audit.access import has_viewed_prediction
from plugin.core.annotations import FrameLabel, StudyAnnotation
from plugin.core.errors import ApplicationError, ConflictError, NotFoundError
from plugin.core.events import EventType, Principal, PrincipalType
from plugin.database.audit_chain import record_event
from plugin.database.status import update_status
from plugin.database.tables import CURRENT_STATES, Conclusion, Review, Study, User
from plugin.registry import get_current_finding
from plugin.review import consensus
from plugin.review.labels import (
    FrameId,
    get_own_labels,
    refresh_labelled_flags,
    require_reviewable,
    save_label,
)
from plugin.review.patients import enrol_patient
from plugin.storage.installation import Installation

_ID_FIELD = Field(default=0, ge=0, lt=2**31)


class ViewedState(BaseModel, frozen=True):
    """The state of a study when a reviewer opened it. An ID of 0 means none."""

    conclusion_id: int = _ID_FIELD
    last_image_id: int = _ID_FIELD
    last_review_id: int = _ID_FIELD
    content_revision: int = _ID_FIELD
    finding: str


class SavedRows(BaseModel, frozen=True):
    """The rows that one save has added, by which it can be undone."""

    review_id: int = _ID_FIELD
    label_ids: tuple[Annotated[int, Field(ge=1, lt=2**31)], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.review_id or self.label_ids)


class SaveResult(NamedTuple):
    """What `save_review` did."""

    rows: SavedRows
    annotation: StudyAnnotation
    """The user's annotation as it is now stored."""
    has_disagreement: bool
    """Whether it contradicts a review that was saved meanwhile. Never set for a blind user."""


def get_study(session: Session, study_id: int) -> Study:
    """Return the study, or raise NotFoundError."""
    study = session.get(Study, study_id)
    if study is None:
        raise NotFoundError(f"There is no study {study_id}.")
    return study


def get_annotation(review: Review | None) -> StudyAnnotation:
    """Return the annotation of `review`, or an empty one for None."""
    return StudyAnnotation.model_validate(review) if review else StudyAnnotation()


def save_review(
    installation: Installation,
    study_id: int,
    user: User,
    viewed_state: ViewedState,
    annotation: StudyAnnotation,
    labels: dict[FrameId, FrameLabel],
    *,
    accept: bool = False,
) -> SaveResult:
    """Save the user's review of a study, and those of `labels` that have changed.

    With `accept`, the outcome is that of the model's conclusion in `viewed_state`.
    """
    with installation.database.begin_write() as session:
        study = get_study(session, study_id)
        require_reviewable(study)
        finding = get_current_finding(installation, session)
        if viewed_state.finding != finding.label:
            raise ConflictError("The active model now looks for another finding. Reload the study.")
        conclusion = session.scalar(
            select(Conclusion).filter_by(id=viewed_state.conclusion_id, study_id=study.id)
        )
        if accept:
            if conclusion is None or user.blind:
                raise ConflictError("There is no result of the model to accept.")
            annotation = annotation.model_copy(update={"outcome": conclusion.outcome})
        annotation = annotation.apply_stages(finding)
        if contradiction := annotation.find_contradiction(finding):
            raise ApplicationError(contradiction)
        reviews = consensus.get_latest_reviews(session, study, viewed_state.finding)
        previous_review = reviews.get(user.name)
        if (
            previous_review
            and previous_review.id > viewed_state.last_review_id
            and get_annotation(previous_review) != annotation
        ):
            raise ConflictError("You have saved this study in another tab since. Reload this page.")
        # A user who is blind now may have viewed this study before that.
        is_blind = user.blind and not has_viewed_prediction(session, user.principal, study.id)
        review = _build_review(
            study, user, viewed_state, annotation, conclusion, previous_review, is_blind=is_blind
        )
        label_ids = _save_labels(session, study, user, viewed_state, labels, is_blind=is_blind)
        if _has_changed(review, previous_review):
            reviews[user.name] = review
            add_review(session, study, review, list(reviews.values()))
        rows = SavedRows(review_id=review.id or 0, label_ids=label_ids)
        update_status(session, study)
        study.signature_outdated |= bool(rows) and study.signed
        concurrent_reviews = [
            other for other in reviews.values() if other.id > viewed_state.last_review_id
        ]
        has_disagreement = not user.blind and consensus.is_disputed([review, *concurrent_reviews])
        return SaveResult(rows, annotation, has_disagreement)


def _build_review(
    study: Study,
    user: User,
    viewed_state: ViewedState,
    annotation: StudyAnnotation,
    conclusion: Conclusion | None,
    previous_review: Review | None,
    *,
    is_blind: bool,
) -> Review:
    last_image_id = min(viewed_state.last_image_id, study.images[-1].id)
    prediction_visible = not is_blind and conclusion is not None
    if previous_review and previous_review.outcome:
        if (
            previous_review.outcome == annotation.outcome
            and previous_review.last_image_id >= last_image_id
        ):
            # An unchanged outcome (with histology added, say) keeps its conclusion and blinding.
            conclusion, prediction_visible = (
                previous_review.conclusion,
                previous_review.prediction_visible,
            )
            last_image_id = previous_review.last_image_id
        prediction_visible |= previous_review.prediction_visible
    return Review(
        study_id=study.id,
        reviewer=user.name,
        finding=viewed_state.finding,
        conclusion_id=conclusion.id if conclusion else None,
        prediction_visible=prediction_visible,
        last_image_id=last_image_id,
        content_revision=viewed_state.content_revision,
        **dict(annotation),
    )


def _has_changed(review: Review, previous_review: Review | None) -> bool:
    """Return whether `review` differs from `previous_review`, in annotation or in coverage."""
    return get_annotation(review) != get_annotation(previous_review) or bool(
        previous_review
        and (previous_review.last_image_id, previous_review.content_revision)
        != (review.last_image_id, review.content_revision)
    )


def _save_labels(
    session: Session,
    study: Study,
    user: User,
    viewed_state: ViewedState,
    labels: dict[FrameId, FrameLabel],
    *,
    is_blind: bool,
) -> tuple[int, ...]:
    """Save those of the user's labels that have changed, and return the IDs of the new rows."""
    images = {image.id: image for image in study.images}
    if foreign_ids := [frame_id for frame_id in labels if frame_id.image_id not in images]:
        raise NotFoundError(f"Frame {foreign_ids[0]} is not of this study.")
    if removed_ids := [
        frame_id for frame_id in labels if images[frame_id.image_id].state not in CURRENT_STATES
    ]:
        raise ConflictError(f"Frame {removed_ids[0]} has been removed from the study. Reload it.")
    saved_labels = get_own_labels(session, study.id, viewed_state.finding, user.name)
    changed_labels = {
        frame_id: label
        for frame_id, label in labels.items()
        if label != saved_labels.get(frame_id, FrameLabel())
    }
    return tuple(
        save_label(
            session,
            frame_id,
            label,
            reviewer=user.principal,
            finding=viewed_state.finding,
            prediction_visible=(
                not is_blind and images[frame_id.image_id].assessment_id is not None
            ),
        ).id
        for frame_id, label in changed_labels.items()
    )


def add_review(
    session: Session,
    study: Study,
    review: Review,
    latest_reviews: list[Review],
    event_type: EventType = EventType.STUDY_REVIEWED,
) -> None:
    """Store `review`, and update the study. `latest_reviews` includes `review`."""
    session.add(review)
    session.flush()
    effective_reviews = consensus.get_effective_reviews(study, latest_reviews) or [review]
    study.review = max(
        effective_reviews,
        key=lambda each: (
            each.outcome is not None,
            not consensus.is_imported(each),
            consensus.covers_study(each, study),
            each.id,
        ),
    )
    study.reopened = not consensus.covers_study(study.review, study)
    study.disputed = consensus.is_disputed(effective_reviews)
    study.revision += 1
    images = [image for image in study.images if image.state in CURRENT_STATES]
    refresh_labelled_flags(session, study, images, review.finding)
    enrol_patient(session, study)
    record_event(
        session,
        event_type,
        study,
        principal=Principal(PrincipalType.USER, review.reviewer),
        finding=review.finding,
        saw_machine=review.prediction_visible,
        **get_annotation(review).model_dump(mode="json"),
    )
