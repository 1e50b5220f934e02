"""Reading and labelling a single frame, with the audit events that this requires."""

from concurrent.futures import BrokenExecutor

from monai_bundle.core.errors import UnreadableImageError
from monai_bundle.core.results import FrameResult
from plugin.audit.access import AccessAuditor, has_viewed_prediction
from plugin.core.annotations import FrameLabel
from plugin.core.errors import ConflictError, DamagedFileError, NotFoundError
from plugin.core.events import EventType, Principal
from plugin.registry import get_bundle, get_current_finding
from plugin.review.annotator import Annotator
from plugin.review.labels import (
    FrameId,
    get_frame_results,
    get_image,
    get_labels,
    get_own_labels,
    save_label,
)
from plugin.review.sampling import lease_image
from plugin.runtime import jobs
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation


class FramePrediction(FrameResult, frozen=True):
    """A frame's result, with the model that produced it. The field names are those of the API."""

    model: str
    """The model's hash."""
    finding: str
    validated: bool


def render_frame(
    installation: Installation,
    workers: WorkerPool,
    auditor: AccessAuditor,
    principal: Principal,
    frame_id: FrameId,
    max_side: int,
    *,
    crop: bool = False,
) -> bytes:
    """Return the frame as a JPEG of at most `max_side` pixels a side, and record the view.

    With `crop`, it shows only the field of view.
    """
    with installation.database.begin_read() as session:
        image = get_image(session, frame_id)
        study = image.study
        result = get_frame_results(image).get(frame_id)
    file = installation.get_image_file(image)
    if file is None:
        raise NotFoundError("Retention has removed this image.")
    if image.crash_count or (result and not result.readable):  # it may crash or hang a worker again
        raise NotFoundError("This image cannot be read.")
    auditor.record_image_view(principal, study)
    try:
        return workers.submit(jobs.render_frame, file, frame_id.frame, max_side, crop).result()
    except (UnreadableImageError, DamagedFileError, BrokenExecutor) as error:
        raise NotFoundError(f"This image cannot be read: {error}") from error


def read_prediction(
    installation: Installation, auditor: AccessAuditor, annotator: Annotator, frame_id: FrameId
) -> FramePrediction:
    """Return the frame's latest result, and record that `annotator` has viewed a prediction."""
    annotator.require_unblinded("predictions")
    with installation.database.begin_read() as session:
        image = get_image(session, frame_id)
        study, assessment = image.study, image.assessment
        result = get_frame_results(image).get(frame_id)
    if result is None or assessment is None:
        raise ConflictError("No model has scored this frame. Is one active?")
    auditor.record_view(
        annotator.principal, study, f"result of {frame_id}", prediction_visible=True
    )
    manifest = get_bundle(installation, assessment.model_hash).manifest
    return FramePrediction(
        **dict(result),
        model=assessment.model_hash,
        finding=manifest.finding.label,
        validated=manifest.validated,
    )


def read_label(
    installation: Installation, auditor: AccessAuditor, annotator: Annotator, frame_id: FrameId
) -> FrameLabel:
    """Return the annotator's own label, or else the latest of any reviewer, and record the view.

    A blind annotator gets only their own, because another's may be an accepted prediction.
    """
    with installation.database.begin_read() as session:
        study = get_image(session, frame_id).study
        finding = get_current_finding(installation, session).label
        by_reviewer = get_labels(session, study.id, finding).get(frame_id, {})
    label = by_reviewer.get(annotator.principal.name)
    if label is None and not annotator.blind:
        label = next(reversed(by_reviewer.values()), None)
    if label is None:
        raise NotFoundError("This frame has no label of its own.")
    auditor.record_view(annotator.principal, study, f"label of {frame_id}")
    return label


def update_label(
    installation: Installation,
    annotator: Annotator,
    frame_id: FrameId,
    changes: FrameLabel,
    *,
    expected_finding: str | None = None,
    expected_label: FrameLabel | None = None,
    is_undo: bool = False,
) -> None:
    """Save the annotator's own label. A field that `changes` leaves unset keeps its last value.

    With `is_undo`, `changes` is an earlier label: it is audited as an undo, and the frame is leased
    again. Raise ConflictError if `expected_finding` is given and is not the one under review, or
    if `expected_label` is given and the annotator's current label is neither that nor the new one.
    """
    principal = annotator.principal
    if changes.regions:  # their validation would reveal which frames the model has assessed
        annotator.require_unblinded("regions")
    with installation.database.begin_write() as session:
        study_id = get_image(session, frame_id).study_id
        finding = get_current_finding(installation, session).label
        if expected_finding not in (None, finding):
            raise ConflictError(f"The finding under review is now '{finding}'. Reload the page.")
        own_labels = get_own_labels(session, study_id, finding, principal.name)
        current_label = own_labels.get(frame_id, FrameLabel())
        changed_names = changes.model_fields_set & set(FrameLabel.model_fields)
        new_label = current_label.model_copy(
            update={name: getattr(changes, name) for name in changed_names}
        )
        if expected_label is not None and current_label not in (expected_label, new_label):
            raise ConflictError(f"You have since saved another label of frame {frame_id}.")
        save_label(
            session,
            frame_id,
            new_label,
            reviewer=principal,
            finding=finding,
            prediction_visible=has_viewed_prediction(session, principal, study_id),
            event_type=EventType.FRAME_LABEL_UNDONE if is_undo else EventType.FRAME_LABELLED,
        )
        if is_undo:
            lease_image(session, frame_id.image_id, principal)
