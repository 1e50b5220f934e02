"""Imported pathology: a review without a conclusion, under a name that no user can have."""

from sqlalchemy.orm import Session

from plugin.core.annotations import StudyAnnotation
from plugin.core.events import EventType, Principal
from plugin.core.pathology import PATHOLOGY_REVIEWER
from plugin.database.audit_chain import record_event
from plugin.database.status import update_status
from plugin.database.tables import Review, Study
from plugin.review import consensus
from plugin.review.patients import enrol_patient

PATHOLOGY_FIELDS = ("histology", "olga_stage", "olgim_stage", "metaplasia", "h_pylori")


def find_conflict(
    session: Session, study: Study, finding: str, pathology: StudyAnnotation
) -> str | None:
    """Return which entry of a clinician contradicts `pathology`, or None.

    An entry that a signature has overruled does not count.
    """
    reviews = consensus.get_latest_reviews(session, study, finding).values()
    for review in consensus.get_effective_reviews(study, reviews):
        for name in () if consensus.is_imported(review) else PATHOLOGY_FIELDS:
            entered, imported = getattr(review, name), getattr(pathology, name)
            if entered and imported and entered != imported:
                return f"{review.reviewer} entered {name} {entered}"
    return None


def save_pathology(
    session: Session,
    study: Study,
    finding: str,
    pathology: StudyAnnotation,
    principal: Principal,
    sheet_hash: str,
) -> None:
    """Add `pathology` to the study. Clinicians' reviews, and a signature, stay as they are."""
    review = Review(
        study_id=study.id,
        reviewer=PATHOLOGY_REVIEWER,
        finding=finding,
        conclusion_id=study.conclusion_id,
        prediction_visible=False,
        last_image_id=max((image.id for image in study.images), default=0),
        content_revision=study.content_revision,
        **dict(pathology),
    )
    session.add(review)
    session.flush()
    # Training and retention go by the study's review, so this one serves until a clinician's does.
    if study.review is None or consensus.is_imported(study.review):
        study.review, study.reopened = review, False
    if study.review.finding == finding:
        reviews = consensus.get_latest_reviews(session, study, finding).values()
        study.disputed = consensus.is_disputed(consensus.get_effective_reviews(study, reviews))
    study.revision += 1
    enrol_patient(session, study)
    update_status(session, study)
    record_event(
        session,
        EventType.PATHOLOGY_IMPORTED,
        study,
        principal=principal,
        finding=finding,
        sheet_sha256=sheet_hash,
        **pathology.model_dump(mode="json", include={*PATHOLOGY_FIELDS, "comment"}),
    )
