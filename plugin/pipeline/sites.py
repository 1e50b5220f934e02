"""Resolving each frame's site within its study. No frame is scored again for that."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from monai_bundle.core.anatomy import FrameClassification
from monai_bundle.frames.capture_order import CapturePosition, sort_by_capture
from monai_bundle.inference.procedure import resolve_sites
from plugin.database.status import compute_max_uncertainty
from plugin.database.tables import CURRENT_STATES, Image, ImageState, Study


def resolve_image_sites(images: Sequence[Image]) -> dict[Image, dict[int, FrameClassification]]:
    """Return the classifications of one study's `images`, with each site in its procedure.

    Images that routing excludes are no evidence for the procedure, and have no classifications.
    """
    in_capture_order = sort_by_capture(
        {
            image: CapturePosition(
                "", image.series_uid, image.series_number or 0, image.instance_number or 0
            )
            for image in sorted(images, key=lambda image: image.id)
            if image.state is not ImageState.EXCLUDED
        }
    )
    frames = [
        (image, number) for image in in_capture_order for number in sorted(image.classifications)
    ]
    resolved: dict[Image, dict[int, FrameClassification]] = {image: {} for image in images}
    classifications = resolve_sites([image.classifications[number] for image, number in frames])
    for (image, number), classification in zip(frames, classifications, strict=True):
        assert classification
        resolved[image][number] = classification
    return resolved


def store_resolved_sites(session: Session, study: Study) -> list[dict[str, object]]:
    """Resolve and store the study's sites. Return the frames that changed, for an audit event."""
    query = select(Image).where(Image.study_id == study.id, Image.state.in_(CURRENT_STATES))
    changed_frames: list[dict[str, object]] = []
    images = session.scalars(query.order_by(Image.id)).all()
    for image, classifications in resolve_image_sites(images).items():
        changes = {
            number: classification
            for number, classification in classifications.items()
            if classification != image.classifications[number]
        }
        if not changes:
            continue
        image.classifications = classifications
        if image.assessment:
            image.uncertainty = compute_max_uncertainty(image.results)
        changed_frames += [
            {"instance_uid": image.uid, "frame": number, "site": classification.site}
            for number, classification in changes.items()
        ]
    return changed_frames
