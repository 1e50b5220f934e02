"""Reducing a frame to its field of view, with its text masked."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from monai_bundle.frames.field_of_view import FieldOfView
from monai_bundle.frames.interlacing import remove_combing
from monai_bundle.frames.loader import Frame, load_candidates, load_numbered_frame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.frames.preprocessing import (
    PreprocessedFrame,
    RejectedFrame,
    preprocess_file,
    preprocess_frame,
)
from monai_bundle.redaction.text_detector import find_text


@dataclass(frozen=True)
class RedactedFrame:
    """A frame's field of view at its original resolution. Text and the border are black."""

    number: int
    pixels: Pixels
    source_hash: str
    """The hash by which a bundle lists the original among its training frames."""
    has_text: bool
    source_size: tuple[int, int]
    device: str


def redact_frames(
    path: Path, numbers: Collection[int] | None = None
) -> Iterator[RedactedFrame | RejectedFrame]:
    """Yield the frames `numbers` of a file, by default those that would be scored.

    A frame that fails the quality checks is rejected, because it may be a scanned form or a menu.
    Raises UnreadableImageError.
    """
    pending = set(numbers or (frame.number for frame in preprocess_file(path)))
    for frame in load_candidates(path):  # one pass, because a video is slow to seek in
        if frame.number in pending and isinstance(frame, Frame):
            pending.remove(frame.number)
            yield _redact_frame(frame)
    for number in sorted(pending):
        yield _redact_frame(load_numbered_frame(path, number))


def _redact_frame(frame: Frame) -> RedactedFrame | RejectedFrame:
    preprocessed = preprocess_frame(frame)
    if not isinstance(preprocessed, PreprocessedFrame):
        return preprocessed
    field_of_view = preprocessed.field_of_view
    pixels = _crop_original(
        remove_combing(frame.pixels, is_flagged=frame.is_interlaced), field_of_view
    )
    inside = cv2.resize(field_of_view.mask * np.uint8(255), pixels.shape[1::-1]) == 255
    is_text = find_text(pixels) & inside
    return RedactedFrame(
        number=frame.number,
        pixels=pixels * (inside & ~is_text)[..., None],
        source_hash=field_of_view.compute_digest(),
        has_text=bool(is_text.any()),
        source_size=preprocessed.frame_size,
        device=preprocessed.device,
    )


def _crop_original(pixels: Pixels, field_of_view: FieldOfView) -> Pixels:
    height, width = (round(side * field_of_view.scale) for side in field_of_view.mask.shape)
    top, left = field_of_view.top, field_of_view.left
    return np.ascontiguousarray(pixels[top : top + height, left : left + width])
