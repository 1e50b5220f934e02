"""Signing: a reviewer sends one saved review as the study's verified result."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.errors import ApplicationError, ConflictError
from plugin.core.events import EventType
from plugin.database.audit_chain import record_event
from plugin.database.queries import HAS_UNCOMPARED_RESEND, get_current_images
from plugin.database.tables import Image, Report, Review, Study, StudyState, User
from plugin.delivery import outbox
from plugin.pipeline import versions
from plugin.registry import find_manifest, get_bundle
from plugin.reports.report_data import Signature
from plugin.review import consensus
from plugin.review.labels import get_own_labels
from plugin.review.reviews import get_annotation, get_study
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation


def get_review_to_sign(session: Session, study: Study, user: User) -> Review | None:
    """Return the user's own review, or else the study's review if it is undisputed, or None."""
    if study.review is None or consensus.is_imported(study.review):
        return None
    reviews = consensus.get_latest_reviews(session, study, study.review.finding)
    return reviews.get(user.name) or (None if study.disputed else study.review)


def find_signing_blocker(
    installation: Installation, session: Session, study: Study, user: User
) -> str | None:
    """Return why the user cannot sign the study now, or None."""
    if user.blind:
        return "A signed report shows the model's answer, so a blind reviewer cannot sign."
    if study.held:
        return "This study is held until an administrator resolves it."
    resend_query = select(Study.id).where(Study.id == study.id, HAS_UNCOMPARED_RESEND)
    if study.state is StudyState.RECEIVING or session.scalar(resend_query):
        return "This study is still being received or scored."
    if study.state is not StudyState.REPORTED or study.conclusion is None:
        return "Only a study that a model has reported on can be signed."
    review = get_review_to_sign(session, study, user)
    if review is None and study.disputed:
        return "Its reviewers disagree. Save your own conclusion first."
    if review is None or review.outcome is None:
        return "Save a conclusion first."
    if not consensus.covers_study(review, study):
        return "Its images or patient details have changed since the review. Check, and save again."
    manifest = find_manifest(installation, study.conclusion.model_hash)
    if manifest is None:
        return f"Model {study.conclusion.model_hash[:12]} is damaged. Have it added again."
    if review.finding != manifest.finding.label:
        return "The review and the model's result are of different findings."
    return get_annotation(review).find_contradiction(manifest.finding)


def build_signature(
    installation: Installation, session: Session, review: Review, signer: User, images: list[Image]
) -> Signature:
    """Return the signature on `review`, with the signer's own labels of `images`."""
    instance_uids = {image.id: image.uid for image in images}
    own_labels = get_own_labels(session, review.study_id, review.finding, signer.name)
    labels = {
        (instance_uids[frame_id.image_id], frame_id.frame): label
        for frame_id, label in own_labels.items()
        if frame_id.image_id in instance_uids
    }
    institution = installation.settings.institution or installation.settings.listener.ae_title
    return Signature(signer.full_name, institution, get_annotation(review), labels)


def sign_study(
    installation: Installation, workers: WorkerPool, study_id: int, user: User, revision: int
) -> None:
    """Build a signed report version, and queue it for delivery.

    Raise ConflictError if the study is no longer at `revision`, the one that the signer viewed.
    """
    with installation.database.begin_read() as session:
        study = get_study(session, study_id)
        if study.revision != revision:
            raise ConflictError("The study has changed since you opened it, so it was not signed.")
        if reason := find_signing_blocker(installation, session, study, user):
            raise ApplicationError(reason)
        review = get_review_to_sign(session, study, user)
        conclusion = study.conclusion
        assert review
        assert conclusion
        images = get_current_images(session, study)
        signature = build_signature(installation, session, review, user, images)
        bundle = get_bundle(installation, conclusion.model_hash)
        report_data = versions.describe_version(
            installation, session, study, images, bundle, signature
        )
    objects, errors = versions.build_objects(installation, workers, report_data)
    with versions.lock_study_revision(installation, study, objects) as (session, study):
        # A pending preliminary result must not arrive after the signed one.
        outbox.cancel_preliminary(session, study, user.principal)
        report = Report(
            version=report_data.version,
            created_at=report_data.created_at,
            conclusion_id=conclusion.id,
            review_id=review.id,
            signed_by=user.name,
            objects=objects,
            missing_types=list(errors),
        )
        study.reports.append(report)
        study.review = session.get_one(Review, review.id)
        study.signed, study.signature_outdated, study.disputed = True, False, False
        study.due_at, study.note = None, ""
        record_event(
            session,
            EventType.STUDY_SIGNED,
            study,
            principal=user.principal,
            outcome=review.outcome,
            version=report.version,
            objects=versions.describe_objects(objects),
        )
        if errors:
            study.note = f"{versions.describe_errors(errors)}; sign it again to retry"
            record_event(session, EventType.REPORT_FAILED, study, error_message=study.note)
        outbox.enqueue_report(installation, session, report)
