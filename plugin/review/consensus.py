"""What a study's reviewers agree on. Their reviews are compared, and never merged."""

from collections.abc import Collection, Hashable, Iterable, Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.annotations import FrameLabel, LabelClass
from plugin.core.pathology import PATHOLOGY_REVIEWER
from plugin.database.tables import CURRENT_STATES, Report, Review, Study


def get_latest_reviews(session: Session, study: Study, finding: str) -> dict[str, Review]:
    """Return each reviewer's latest review of the finding, by reviewer."""
    query = select(Review).filter_by(study_id=study.id, finding=finding).order_by(Review.id)
    return {review.reviewer: review for review in session.scalars(query)}


def is_imported(review: Review) -> bool:
    """Return whether `review` is imported pathology, and so no clinician's."""
    return review.reviewer == PATHOLOGY_REVIEWER


def get_last_signed_report(study: Study) -> Report | None:
    """Return the study's latest signed report, or None."""
    return next((report for report in reversed(study.reports) if report.signed_by), None)


def get_effective_reviews(study: Study, reviews: Iterable[Review]) -> list[Review]:
    """Return `reviews` without those that a later signature has overruled."""
    signed_report = get_last_signed_report(study)
    return [
        review
        for review in reviews
        if signed_report is None
        or review.id == signed_report.review_id
        or review.created_at > signed_report.created_at
    ]


def is_disputed(reviews: Collection[Review]) -> bool:
    """Return whether two of `reviews` state different outcomes, or different histology."""
    outcomes = {review.outcome for review in reviews}
    histologies = {review.histology for review in reviews}
    return len(outcomes - {None}) > 1 or len(histologies - {None}) > 1


def covers_study(review: Review, study: Study) -> bool:
    """Return whether the reviewer saw the study's current images and patient details."""
    return review.content_revision == study.content_revision and all(
        image.id <= review.last_image_id for image in study.images if image.state in CURRENT_STATES
    )


def get_unanimous_value[T: Hashable](values: Iterable[T | None]) -> T | None:
    """Return the one value that is stated, or None if there is none or there are several."""
    distinct = set(values) - {None}
    return distinct.pop() if len(distinct) == 1 else None


def get_agreed_label(labels: Mapping[str, FrameLabel], signer: str | None) -> FrameLabel:
    """Return a frame's label for training, from `labels` by reviewer.

    Where they differ, the signer's label takes precedence. Without one, a disputed frame is
    unusable, and a disputed region or site has no label.
    """
    signer_label = labels.get(signer or "", FrameLabel())
    label_classes = {label.mark for label in labels.values()} - {None}
    label_class = signer_label.mark or (
        LabelClass.UNUSABLE if len(label_classes) > 1 else get_unanimous_value(label_classes)
    )
    regions = dict.fromkeys(region for label in labels.values() for region in label.regions)
    agreed_regions = [
        region
        for region in regions
        if region in signer_label.regions
        or region.model_copy(update={"positive": not region.positive}) not in regions
    ]
    site = signer_label.site or get_unanimous_value(label.site for label in labels.values())
    return FrameLabel.model_construct(mark=label_class, site=site, regions=tuple(agreed_regions))
