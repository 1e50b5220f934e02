"""The JSON API, authenticated by token. No route signs a study, sends it or activates a model."""

from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from plugin.core.annotations import FrameLabel
from plugin.learning.training_job import TrainingStatus
from plugin.review import frame_queue, frames, sampling
from plugin.review.frame_queue import FrameItem
from plugin.review.labels import FrameId
from plugin.review.overview import ActiveModelSummary, describe_active_model
from plugin.review.study_queries import ReviewedStudy, StudyFilters, read_studies, read_study
from plugin.review.worklist import StudySummary
from plugin.web.authorisation import CurrentAnnotator, LabelToken, ReadToken
from plugin.web.context import (
    AuditorDependency,
    ContextDependency,
    InstallationDependency,
    JobRunnerDependency,
    RowId,
)
from plugin.web.query_parameters import reject_unknown_parameters

Cursor = Annotated[int | None, Query(ge=0, lt=2**31)]

_FULL_SIZE = 2**16  # pixels; larger than any DICOM image's side

router = APIRouter(prefix="/api", dependencies=[Depends(reject_unknown_parameters)])


class LabelUpdate(FrameLabel, frozen=True):
    """The fields of a label to change, with an optional precondition."""

    expected: FrameLabel | None = None
    """The annotator's current label. If that is another, the response is 409."""


@router.get("/token")
def get_token(token: ReadToken) -> dict[str, str]:
    """Return the name and scope of the request's token."""
    return {"name": token.name, "scope": token.scope}


@router.get("/model")
def get_model(installation: InstallationDependency, _: ReadToken) -> ActiveModelSummary:
    """Return the active model's summary."""
    return describe_active_model(installation)


@router.get("/studies")
def list_studies(
    installation: InstallationDependency,
    token: ReadToken,
    filters: Annotated[StudyFilters, Query()],
) -> list[StudySummary]:
    """Return the newest `limit` studies that match every filter."""
    return read_studies(installation, token.principal, filters)


@router.get("/studies/{study_id}")
def get_study(
    installation: InstallationDependency,
    auditor: AuditorDependency,
    token: ReadToken,
    study_id: RowId,
) -> ReviewedStudy:
    """Return one study with its reviews."""
    return read_study(installation, auditor, token.principal, study_id)


@router.get("/frames")
def list_frames(
    installation: InstallationDependency,
    _: LabelToken,
    limit: Annotated[int, Query(ge=1, le=5000)] = 1000,
    after: Cursor = 0,
) -> list[FrameItem]:
    """Return the frames of the first `limit` images with an ID above `after`."""
    return frame_queue.list_frames(installation, after or 0, limit)


@router.get("/frames/count")
def count_images(installation: InstallationDependency, _: LabelToken) -> dict[str, int]:
    """Return the numbers of labellable and of labelled images."""
    image_count, labelled_count = frame_queue.count_images(installation)
    return {"images": image_count, "labelled": labelled_count}


@router.get("/frames/next")
def get_next_frame(
    installation: InstallationDependency, annotator: CurrentAnnotator
) -> FrameItem | None:
    """Return the unlabelled frame with the highest uncertainty, or null. It is not leased."""
    return sampling.find_most_uncertain_frame(installation, annotator)


@router.post("/frames/next")
def lease_next_frame(
    installation: InstallationDependency,
    annotator: CurrentAnnotator,
    sample_request: sampling.SampleRequest,
) -> sampling.Sample | None:
    """Lease and return an unlabelled frame, or null if none is available."""
    return sampling.lease_next_frame(installation, annotator, sample_request)


@router.get("/frames/{frame}")
def get_frame(installation: InstallationDependency, _: LabelToken, frame: str) -> FrameItem:
    """Return one frame's item."""
    return frame_queue.get_frame_item(installation, FrameId.from_string(frame))


@router.post("/frames/{frame}/lease")
def renew_lease(
    installation: InstallationDependency, annotator: CurrentAnnotator, frame: str
) -> sampling.LeaseStatus:
    """Renew the annotator's lease on the frame's image, and return the frame's current state."""
    return sampling.renew_lease(installation, annotator.principal, FrameId.from_string(frame))


@router.get("/frames/{frame}/picture")
def get_frame_image(
    context: ContextDependency, auditor: AuditorDependency, annotator: CurrentAnnotator, frame: str
) -> Response:
    """Return the frame as a full-size JPEG."""
    frame_id = FrameId.from_string(frame)
    jpeg = frames.render_frame(
        context.installation, context.workers, auditor, annotator.principal, frame_id, _FULL_SIZE
    )
    return Response(jpeg, media_type="image/jpeg")


@router.get("/frames/{frame}/result", response_model_exclude={"readable"})
def get_frame_result(
    installation: InstallationDependency,
    auditor: AuditorDependency,
    annotator: CurrentAnnotator,
    frame: str,
) -> frames.FramePrediction:
    """Return the model's result for the frame."""
    return frames.read_prediction(installation, auditor, annotator, FrameId.from_string(frame))


@router.get("/frames/{frame}/label")
def get_frame_label(
    installation: InstallationDependency,
    auditor: AuditorDependency,
    annotator: CurrentAnnotator,
    frame: str,
) -> FrameLabel:
    """Return the annotator's own label, or else the latest of any reviewer."""
    return frames.read_label(installation, auditor, annotator, FrameId.from_string(frame))


@router.put("/frames/{frame}/label", status_code=HTTPStatus.NO_CONTENT)
def put_frame_label(
    installation: InstallationDependency,
    annotator: CurrentAnnotator,
    frame: str,
    label: LabelUpdate,
    finding: str | None = None,
    undo: bool = False,
) -> None:
    """Save the annotator's own label. An omitted field keeps its last value."""
    frame_id = FrameId.from_string(frame)
    frames.update_label(
        installation,
        annotator,
        frame_id,
        label,
        expected_finding=finding,
        expected_label=label.expected,
        is_undo=undo,
    )


@router.post("/training", status_code=HTTPStatus.ACCEPTED)
def start_training(job_runner: JobRunnerDependency, annotator: CurrentAnnotator) -> TrainingStatus:
    """Start training a candidate, and return the job's status."""
    annotator.require_training_permission()
    return job_runner.start_job(annotator.principal)


@router.get("/training")
def get_training_status(
    job_runner: JobRunnerDependency, annotator: CurrentAnnotator
) -> TrainingStatus:
    """Return the status of the latest training job."""
    annotator.require_unblinded("training results")
    return job_runner.get_status()
