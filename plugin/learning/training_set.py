"""The training set that the reviews define. Every label in it was given by a person."""

from collections.abc import Iterator

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from monai_bundle.core.results import Outcome
from monai_bundle.training.data.labelled_image import NORMAL_LABEL, OTHER_LABEL, LabelledImage
from plugin.core.annotations import LabelClass
from plugin.database.queries import get_current_images
from plugin.database.tables import Image, ImageState, Label, Study, StudyState
from plugin.review import consensus
from plugin.review.labels import get_frame_results, get_labels
from plugin.review.patients import get_held_out_patients, get_patient_key, get_pseudonym
from plugin.storage.installation import Installation

MIN_PATIENTS_PER_LABEL = 2


def list_labelled_images(
    installation: Installation, session: Session, finding: str
) -> list[LabelledImage]:
    """Return the labelled frames in order of arrival, so that equal reviews give equal models."""
    return list(_iter_training_set(installation, session, finding))


def count_missing_patients(
    installation: Installation, session: Session, finding: str
) -> dict[str, int]:
    """Return how many more "positive" and "negative" patients training needs, omitting zeros.

    It reads studies only until both classes have MIN_PATIENTS_PER_LABEL that are not held out.
    """
    held_out = get_held_out_patients(session)
    patients: dict[str, set[str]] = {finding: set(), NORMAL_LABEL: set()}
    for image in _iter_training_set(installation, session, finding):
        if image.label in patients and image.patient not in held_out:
            patients[image.label].add(image.patient)
            if min(map(len, patients.values())) >= MIN_PATIENTS_PER_LABEL:
                break
    return {
        outcome: missing_count
        for outcome, label in (("positive", finding), ("negative", NORMAL_LABEL))
        if (missing_count := MIN_PATIENTS_PER_LABEL - len(patients[label])) > 0
    }


def _iter_training_set(
    installation: Installation, session: Session, finding: str
) -> Iterator[LabelledImage]:
    is_reviewed = or_(Study.review_id.is_not(None), Study.id.in_(select(Label.study_id)))
    query = select(Study).where(is_reviewed, ~Study.held, Study.state != StudyState.WITHDRAWN)
    for study in session.scalars(query.order_by(Study.id)).all():
        yield from _iter_labelled_images(installation, session, study, finding)


def _iter_labelled_images(
    installation: Installation, session: Session, study: Study, finding: str
) -> Iterator[LabelledImage]:
    latest_reviews = consensus.get_latest_reviews(session, study, finding).values()
    effective_reviews = consensus.get_effective_reviews(study, latest_reviews)
    study_outcome = consensus.get_unanimous_value(review.outcome for review in effective_reviews)
    # Histology is a fact that any one reviewer may have entered.
    histology = consensus.get_unanimous_value(review.histology for review in latest_reviews)
    if histology is None:
        histology = consensus.get_unanimous_value(review.histology for review in effective_reviews)
    if histology is None and any(review.histology for review in effective_reviews):
        return
    signed_report = consensus.get_last_signed_report(study)
    signer = signed_report.signed_by if signed_report else None
    labels = get_labels(session, study.id, finding)
    pseudonym = get_pseudonym(session, study)
    class_names = {"positive": finding, "negative": NORMAL_LABEL}
    for image in get_current_images(session, study):
        if image.file is None:
            continue
        results = get_frame_results(image)
        labelled_frame_ids = (frame_id for frame_id in labels if frame_id.image_id == image.id)
        for frame_id in sorted({*results, *labelled_frame_ids}):
            label = consensus.get_agreed_label(labels.get(frame_id, {}), signer)
            result = results.get(frame_id)
            # Training applies its own scope, at the reviewer's site, to a frame out of scope.
            is_rejected = result is not None and result.in_scope and result.probability is None
            if label.mark is LabelClass.UNUSABLE:
                continue
            if not label.mark and not _inherits_study_label(study, image, is_rejected):
                continue
            outcome = histology or label.mark or study_outcome
            class_name = (
                OTHER_LABEL if label.mark is LabelClass.OTHER else class_names.get(outcome or "")
            )
            if class_name is None:
                continue
            # A biopsy can miss a patch, but no region that it contradicts is trained as positive.
            regions = tuple(
                (*region.bounding_box, region.positive)
                for region in label.regions
                if not (region.positive and histology == "negative")
            )
            # The label of an image that no model has scored applies to all its frames.
            frame = frame_id.frame if image.assessment or image.frame_count == 1 else None
            classification = image.classifications.get(frame) if frame else None
            yield LabelledImage(
                installation.spool.get_path(image.file),
                class_name,
                get_patient_key(study),
                frame=frame,
                regions=regions,
                sha256=image.sha256,
                exam=str(study.id),
                pseudonym=pseudonym,
                site=label.site or (classification.site if classification else None),
            )


def _inherits_study_label(study: Study, image: Image, is_rejected: bool) -> bool:
    """Return whether the study's label applies to a frame of `image`.

    It does not apply to a frame that the model rejected within its scope, or the next model would
    treat such frames as in-distribution. The exception is a study that was not assessable: so many
    rejections indicate an error of the model.
    """
    review = study.review
    if review is None or image.id > review.last_image_id or image.state is ImageState.EXCLUDED:
        return False
    if study.reopened and study.state is StudyState.SKIPPED:  # it has proved to be of another organ
        return False
    conclusion = study.conclusion
    return not is_rejected or conclusion is None or conclusion.outcome is Outcome.NOT_ASSESSABLE
