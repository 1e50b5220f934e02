"""The frames that can be labelled one by one. Their IDs contain no patient data."""

from typing import Self

from pydantic import BaseModel
from sqlalchemy import func, select

from monai_bundle.core.anatomy import Light, Site
from plugin.database.tables import Image, ImageState, Study, StudyState
from plugin.review.labels import FrameId, get_frame_results, get_image
from plugin.storage.installation import Installation

_LABELLABLE_CONDITIONS = (
    Image.state.in_((ImageState.WAITING, ImageState.SCORED)),
    Image.file.is_not(None),
    Image.study_id.not_in(
        select(Study.id).where(
            Study.state.in_((StudyState.SKIPPED, StudyState.WITHDRAWN)) | Study.held
        )
    ),
)


class FrameItem(BaseModel):
    """A frame, with the IDs of its image and study. The field names are those of the API."""

    id: str
    image: int
    study: int
    labelled: bool
    site: Site | None
    """The frame classifier's. None, like `light`, until it has classified the frame."""
    light: Light | None

    @classmethod
    def from_image(cls, image: Image, frame_id: FrameId) -> Self:
        """Return the item for one frame of `image`."""
        classification = image.classifications.get(frame_id.frame)
        return cls(
            id=str(frame_id),
            image=image.id,
            study=image.study_id,
            labelled=image.labelled,
            site=classification.site if classification else None,
            light=classification.mode.light if classification else None,
        )


def get_frame_item(installation: Installation, frame_id: FrameId) -> FrameItem:
    """Return the frame's item, or raise NotFoundError."""
    with installation.database.begin_read() as session:
        return FrameItem.from_image(get_image(session, frame_id), frame_id)


def list_frames(
    installation: Installation, after_image_id: int, max_images: int
) -> list[FrameItem]:
    """Return the frames of the next `max_images` labellable images, in order of image ID."""
    query = select(Image).where(*_LABELLABLE_CONDITIONS, Image.id > after_image_id)
    with installation.database.begin_read() as session:
        return [
            FrameItem.from_image(image, frame_id)
            for image in session.scalars(query.order_by(Image.id).limit(max_images)).all()
            for frame_id in (
                get_frame_results(image) if image.frame_count > 1 else [FrameId(image.id, 1)]
            )
        ]


def count_images(installation: Installation) -> tuple[int, int]:
    """Return the number of labellable images, and how many of them are labelled."""
    query = select(func.count(), func.count().filter(Image.labelled)).where(*_LABELLABLE_CONDITIONS)
    with installation.database.begin_read() as session:
        image_count, labelled_count = session.execute(query).one()
    return image_count, labelled_count
