"""The preprocessing from a file to regions, shared by training, prediction and the service."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from monai_bundle.core.constants import REGION_SIZE
from monai_bundle.core.results import RejectionReason
from monai_bundle.frames.artifacts import ArtifactMasks
from monai_bundle.frames.field_of_view import FieldOfView, find_field_of_view
from monai_bundle.frames.focus import measure_focus
from monai_bundle.frames.image_operations import compute_quantile, resize_image
from monai_bundle.frames.interlacing import remove_combing
from monai_bundle.frames.loader import DamagedFrame, Frame, load_candidates
from monai_bundle.frames.pixels import Pixels
from monai_bundle.frames.regions import place_regions

_MIN_SCALE = 0.4  # a field of view about 200 pixels wide
_MIN_BRIGHTNESS = 90
_MIN_CHROMA = 4
_MAX_WHITE_FRACTION = 0.6
_MIN_DETAIL = 1.4
_MIN_SHARPNESS = 0.135
_MIN_ISOTROPY = 0.4  # sharp white-light frames measure 0.47 or more


@dataclass(frozen=True)
class CroppedFrame:
    """A decoded frame and its field of view, which is None if it has none."""

    frame: Frame | DamagedFrame
    field_of_view: FieldOfView | None


@dataclass(frozen=True)
class RejectedFrame:
    """A frame that fails the quality checks, which are the same for every model."""

    number: int
    digest: str
    reason: RejectionReason
    field_of_view: FieldOfView | None = field(default=None, compare=False)
    """Given if the frame may still show its site."""


@dataclass(frozen=True)
class PreprocessedFrame:
    """A frame that passes the quality checks, with its field of view and region positions."""

    number: int
    digest: str
    field_of_view: FieldOfView
    corners: NDArray[np.intp]
    """Each region's top left (x, y) in the field of view, of shape (REGION_COUNT, 2)."""
    sharpness: float
    frame_size: tuple[int, int]
    """The original frame's (width, height) in pixels."""
    device: str

    @property
    def regions(self) -> Pixels:
        """The regions' pixels, of shape (REGION_COUNT, REGION_SIZE, REGION_SIZE, 3)."""
        pixels = self.field_of_view.pixels
        return np.stack([pixels[y : y + REGION_SIZE, x : x + REGION_SIZE] for x, y in self.corners])

    @property
    def bounding_boxes(self) -> list[tuple[int, int, int]]:
        """Each region's (x, y, size) in pixels of the original frame."""
        return [
            self.field_of_view.to_frame_coordinates(x, y, REGION_SIZE)
            for x, y in self.corners.tolist()
        ]

    @property
    def overview(self) -> Pixels:
        """The masked field of view at the size of a region, for detecting `other` views."""
        return resize_image(self.field_of_view.apply_mask(), (REGION_SIZE, REGION_SIZE))


def preprocess_file(path: Path) -> list[PreprocessedFrame | RejectedFrame]:
    """Return the file's selected frames, without a model. Raises UnreadableImageError."""
    return select_frames(map(crop_frame, load_candidates(path)))


def crop_frame(frame: Frame | DamagedFrame) -> CroppedFrame:
    """Return `frame` with its field of view, which is free of interlacing."""
    if isinstance(frame, DamagedFrame):
        return CroppedFrame(frame, None)
    pixels = remove_combing(frame.pixels, is_flagged=frame.is_interlaced)
    return CroppedFrame(frame, find_field_of_view(pixels))


def select_frames(candidates: Iterable[CroppedFrame]) -> list[PreprocessedFrame | RejectedFrame]:
    """Return the sharpest usable frame of each segment of a file."""
    return [
        max(map(_check_quality, segment), key=_get_sharpness)
        for _, segment in groupby(candidates, lambda each: each.frame.segment)
    ]


def preprocess_frame(frame: Frame) -> PreprocessedFrame | RejectedFrame:
    """Return the frame with its regions placed, or the reason why it fails a quality check."""
    return _check_quality(crop_frame(frame))


def _check_quality(cropped: CroppedFrame) -> PreprocessedFrame | RejectedFrame:
    frame, field_of_view = cropped.frame, cropped.field_of_view
    number, digest = frame.number, frame.digest
    if isinstance(frame, DamagedFrame):
        return RejectedFrame(number, digest, RejectionReason.DAMAGED)
    if field_of_view is None:
        if compute_quantile(frame.pixels[::8, ::8], 0.95) < _MIN_BRIGHTNESS:
            return RejectedFrame(number, digest, RejectionReason.DARK)
        return RejectedFrame(number, digest, RejectionReason.NOT_ENDOSCOPY)
    masks = ArtifactMasks(field_of_view)
    if reason := _find_rejection_reason(field_of_view, masks):
        return RejectedFrame(number, digest, reason)
    corners = place_regions(masks)
    if corners is None:
        return RejectedFrame(number, digest, RejectionReason.INSUFFICIENT_MUCOSA, field_of_view)
    focus = measure_focus(field_of_view, masks)
    if (
        focus.detail < _MIN_DETAIL
        or focus.sharpness < _MIN_SHARPNESS
        or focus.isotropy < _MIN_ISOTROPY
    ):
        return RejectedFrame(number, digest, RejectionReason.BLURRED, field_of_view)
    height, width = frame.pixels.shape[:2]
    return PreprocessedFrame(
        number, digest, field_of_view, corners, focus.sharpness, (width, height), frame.device
    )


def _find_rejection_reason(
    field_of_view: FieldOfView, masks: ArtifactMasks
) -> RejectionReason | None:
    if masks.brightness < _MIN_BRIGHTNESS:
        return RejectionReason.DARK
    if masks.white[~masks.border].mean() > _MAX_WHITE_FRACTION:
        return RejectionReason.NOT_ENDOSCOPY
    colours = field_of_view.pixels[::16, ::16][field_of_view.mask[::16, ::16]]
    if compute_quantile(np.ptp(colours, axis=1), 0.5) < _MIN_CHROMA:
        return RejectionReason.GREYSCALE
    if field_of_view.scale < _MIN_SCALE:
        return RejectionReason.TOO_SMALL
    return None


def _get_sharpness(frame: PreprocessedFrame | RejectedFrame) -> float:
    if isinstance(frame, PreprocessedFrame):
        return frame.sharpness
    return -1.0 if frame.reason is RejectionReason.DAMAGED else 0.0
