"""Labels of single frames."""

from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from monai_bundle.core.results import FrameResult
from plugin.core.annotations import FrameLabel
from plugin.core.errors import ApplicationError, NotFoundError
from plugin.core.events import EventType, Principal
from plugin.database.audit_chain import record_event
from plugin.database.tables import CURRENT_STATES, Image, Label, Study, StudyState
from plugin.review.patients import enrol_patient


class FrameId(NamedTuple):
    """Identifies a frame. Its text is "<image ID>-<frame number>"."""

    image_id: int
    frame: int
    """The frame number, from 1."""

    def __str__(self) -> str:
        return f"{self.image_id}-{self.frame}"

    @classmethod
    def from_string(cls, text: str) -> FrameId:
        """Return the ID that `text`, such as "12-1", denotes. Raise NotFoundError if malformed."""
        parts = text.split("-")
        if len(parts) != 2 or not all(part.isdecimal() and len(part) < 10 for part in parts):
            raise NotFoundError("A frame's ID looks like 12-1: its image, and its number in that.")
        return cls(*map(int, parts))


def get_frame_results(image: Image) -> dict[FrameId, FrameResult | None]:
    """Return the result of each scored frame. Until the image is scored, frame 1 maps to None."""
    if image.assessment is None:
        return {FrameId(image.id, 1): None}
    return {FrameId(image.id, result.frame): result for result in image.results}


def get_image(session: Session, frame_id: FrameId) -> Image:
    """Return the current image that contains the frame, or raise NotFoundError."""
    image = session.get(Image, frame_id.image_id)
    if (
        image is None
        or image.state not in CURRENT_STATES
        or not 1 <= frame_id.frame <= image.frame_count
    ):
        raise NotFoundError(f"There is no frame {frame_id}.")
    return image


def get_labels(
    session: Session, study_id: int, finding: str
) -> dict[FrameId, dict[str, FrameLabel]]:
    """Return each reviewer's latest label, by frame and then by reviewer, the newest last."""
    query = select(Label).filter_by(study_id=study_id, finding=finding).order_by(Label.id)
    labels: dict[FrameId, dict[str, FrameLabel]] = {}
    for row in session.scalars(query):
        by_reviewer = labels.setdefault(FrameId(row.image_id, row.frame), {})
        by_reviewer.pop(row.reviewer, None)
        by_reviewer[row.reviewer] = FrameLabel.model_validate(row)
    return labels


def get_own_labels(
    session: Session, study_id: int, finding: str, reviewer: str
) -> dict[FrameId, FrameLabel]:
    """Return the latest labels of one reviewer, by frame."""
    labels = get_labels(session, study_id, finding)
    return {
        frame_id: by_reviewer[reviewer]
        for frame_id, by_reviewer in labels.items()
        if reviewer in by_reviewer
    }


def save_label(
    session: Session,
    frame_id: FrameId,
    label: FrameLabel,
    *,
    reviewer: Principal,
    finding: str,
    prediction_visible: bool,
    event_type: EventType = EventType.FRAME_LABELLED,
) -> Label:
    """Add `label` as the reviewer's latest for the frame, record the event, and return the row."""
    image = get_image(session, frame_id)
    study = image.study
    require_reviewable(study)
    _validate_regions(session, image, frame_id, label)
    serialised_label = label.model_dump(mode="json")
    row = Label(
        study_id=study.id,
        image_id=image.id,
        frame=frame_id.frame,
        reviewer=reviewer.name,
        finding=finding,
        mark=label.mark,
        site=label.site,
        regions=serialised_label["regions"],
        prediction_visible=prediction_visible,
    )
    session.add(row)
    session.flush()
    refresh_labelled_flags(session, study, [image], finding)
    study.revision += 1  # so that a page opened before this label cannot sign
    if label.mark or label.regions:  # a site alone is not a label of the finding
        enrol_patient(session, study)
    record_event(
        session,
        event_type,
        study,
        principal=reviewer,
        finding=finding,
        instance_uid=image.uid,
        frame=frame_id.frame,
        saw_machine=prediction_visible,
        **serialised_label,
    )
    return row


def refresh_labelled_flags(
    session: Session, study: Study, images: list[Image], finding: str
) -> None:
    """Set `labelled` on each image that has a frame with a label class, or a reviewed outcome."""
    query = select(Label).where(
        Label.image_id.in_([image.id for image in images]), Label.finding == finding
    )
    rows = session.scalars(query.order_by(Label.id))
    label_classes = {(row.image_id, row.frame, row.reviewer): row.mark for row in rows}
    labelled_image_ids = {
        image_id for (image_id, *_), label_class in label_classes.items() if label_class
    }
    last_reviewed_image_id = (
        study.review.last_image_id if study.review and study.review.outcome else 0
    )
    for image in images:
        image.labelled = image.id in labelled_image_ids or image.id <= last_reviewed_image_id


def require_reviewable(study: Study) -> None:
    """Raise ApplicationError if the study is withdrawn."""
    if study.state is StudyState.WITHDRAWN:
        raise ApplicationError(
            f"This study was withdrawn ({study.withdrawal_cause}), and cannot be reviewed."
        )


def _validate_regions(session: Session, image: Image, frame_id: FrameId, label: FrameLabel) -> None:
    """Raise ApplicationError on a region that is in neither the result nor an earlier label."""
    if not label.regions:
        return
    result = get_frame_results(image).get(frame_id)
    known_boxes = {
        (region.x, region.y, region.size) for region in (result.regions if result else ())
    }
    for row in session.scalars(select(Label).where(Label.image_id == image.id)):
        known_boxes |= {region.bounding_box for region in FrameLabel.model_validate(row).regions}
    if unknown_boxes := {region.bounding_box for region in label.regions} - known_boxes:
        raise ApplicationError(
            f"Frame {frame_id} has no region with x, y and size {min(unknown_boxes)}."
        )
