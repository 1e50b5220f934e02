"""The data of a study's page, without what a blind reviewer must not see."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from monai_bundle.inference.manifest import Finding, Manifest
from plugin.audit.access import AccessAuditor, record_listing
from plugin.audit.history import HistoryEntry, get_recent_events
from plugin.core.annotations import StudyAnnotation
from plugin.core.settings import DestinationConfig
from plugin.database.queries import get_current_images
from plugin.database.tables import Conclusion, Delivery, Review, Study, User, get_deliveries
from plugin.delivery.recipients import list_destinations
from plugin.delivery.record_envelopes import find_identity_problem
from plugin.pipeline.versions import get_applied_manifest
from plugin.registry import find_manifest, get_current_finding
from plugin.reports.wording import format_requirement
from plugin.review import consensus, signing
from plugin.review.blinding import VisibleStatus, get_visible_note, get_visible_status
from plugin.review.frame_details import FrameDetails, list_frames
from plugin.review.labels import get_labels
from plugin.review.patient_history import list_other_exams
from plugin.review.reviews import ViewedState, get_annotation, get_study
from plugin.storage.installation import Installation

MAX_EVENTS = 500


@dataclass(frozen=True)
class StudyDetails:
    """One study, as one user may see it."""

    study: Study
    finding: Finding
    """The finding under review, which may differ from that of `manifest`."""
    status: VisibleStatus
    note: str
    frames: list[FrameDetails]
    other_exams: list[Study]
    """The patient's other gastroscopies, newest first."""
    conclusion: Conclusion | None
    manifest: Manifest | None
    """That of the conclusion's model. None without a conclusion, or if the model is damaged."""
    own_annotation: StudyAnnotation
    baseline_review: Review | None
    """Images that arrived after this review are marked as new."""
    other_reviews: list[Review]
    """The latest review of each other reviewer."""
    review_history: Sequence[Review]
    """Newest first."""
    review_to_sign: Review | None
    signing_blocker: str | None
    """Why the user cannot sign now, or None."""
    destinations: list[DestinationConfig]
    """The destinations that a signed result would be sent to."""
    identity_problems: dict[str, str | None]
    """By the key of each record destination: why it could not identify the patient, or None."""
    viewed_state: ViewedState
    deliveries: list[Delivery]
    events: list[HistoryEntry]
    """The latest MAX_EVENTS, newest first."""

    @property
    def can_accept(self) -> bool:
        """Whether the model's conclusion is about the finding under review."""
        return self.manifest is not None and self.manifest.finding.label == self.finding.label

    @property
    def requirement(self) -> str | None:
        """How many assessed frames a conclusion needs, as a clause. None without a manifest."""
        if self.manifest is None or self.conclusion is None:
            return None
        frame_count = self.conclusion.frames
        in_scope_count = frame_count - self.conclusion.out_of_scope
        return format_requirement(self.manifest, frame_count, in_scope_count)

    @property
    def prediction_visible(self) -> bool:
        """Whether the details include a prediction for the study or for any frame."""
        return self.conclusion is not None or any(frame.result for frame in self.frames)


@contextmanager
def open_study_details(
    installation: Installation, auditor: AccessAuditor, study_id: int, user: User
) -> Iterator[StudyDetails]:
    """Yield the study's details, and record the view if the block succeeds.

    The read transaction stays open within the block, so that relationships can be loaded.
    """
    with installation.database.begin_read() as session:
        details = _read_details(installation, session, get_study(session, study_id), user)
        yield details
    auditor.record_view(
        user.principal, details.study, "page", prediction_visible=details.prediction_visible
    )
    if details.other_exams:
        record_listing(installation, user.principal, (exam.id for exam in details.other_exams))


def is_view_outdated(installation: Installation, study_id: int, viewed_state: ViewedState) -> bool:
    """Return whether the study's images or patient details have changed since `viewed_state`."""
    review = Review(
        last_image_id=viewed_state.last_image_id, content_revision=viewed_state.content_revision
    )
    with installation.database.begin_read() as session:
        return not consensus.covers_study(review, get_study(session, study_id))


def _read_details(
    installation: Installation, session: Session, study: Study, user: User
) -> StudyDetails:
    finding = get_current_finding(installation, session)
    images = get_current_images(session, study)
    conclusion = None if user.blind else study.conclusion
    manifest = find_manifest(installation, conclusion.model_hash) if conclusion else None
    latest_reviews = consensus.get_latest_reviews(session, study, finding.label)
    other_reviews = [review for review in latest_reviews.values() if review.reviewer != user.name]
    history_query = select(Review).filter_by(study_id=study.id).order_by(Review.id.desc())
    if user.blind:  # another reviewer's review could reveal the model's prediction
        other_reviews = []
        history_query = history_query.filter_by(reviewer=user.name)
    destinations = list_destinations(installation, session, study, is_signed=True)
    return StudyDetails(
        study=study,
        finding=finding,
        status=get_visible_status(session, study, user),
        note=get_visible_note(study, user),
        frames=list_frames(images, get_labels(session, study.id, finding.label), user),
        other_exams=list_other_exams(session, study),
        conclusion=conclusion,
        manifest=get_applied_manifest(manifest, images) if manifest else None,
        own_annotation=get_annotation(latest_reviews.get(user.name)),
        baseline_review=latest_reviews.get(user.name, study.review),
        other_reviews=other_reviews,
        review_history=session.scalars(history_query).all(),
        review_to_sign=None if user.blind else signing.get_review_to_sign(session, study, user),
        signing_blocker=signing.find_signing_blocker(installation, session, study, user),
        destinations=destinations,
        identity_problems={
            each.key: find_identity_problem(study, each) for each in destinations if each.is_record
        },
        viewed_state=ViewedState(
            conclusion_id=study.conclusion_id or 0,
            last_image_id=max((image.id for image in images), default=0),
            last_review_id=max((review.id for review in latest_reviews.values()), default=0),
            content_revision=study.content_revision,
            finding=finding.label,
        ),
        # A result is replaced when the conclusion changes, so the deliveries are evidence of it.
        deliveries=[] if user.blind else get_deliveries(study),
        events=[] if user.blind else get_recent_events(session, study.id, MAX_EVENTS),
    )
