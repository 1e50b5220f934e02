"""Finding the endoscope's field of view in a frame, and resizing it to a standard area."""

import hashlib
from dataclasses import dataclass

import cv2
import numpy as np

from monai_bundle.frames.image_operations import (
    compute_channel_maximum,
    compute_quantile,
    resize_image,
)
from monai_bundle.frames.overlays import find_overlays
from monai_bundle.frames.pixels import Mask, Pixels

FIELD_OF_VIEW_SIZE = 512
"""The geometric mean of a resized field of view's width and height, in pixels."""

_SEARCH_SIZE = 320  # approximate longest side of the subsampled frame, in pixels
_FOREGROUND_MARGIN = 10  # grey levels above the black level
_MAX_BLACK_LEVEL = 32
_MAX_ASPECT_RATIO = 2.5
_SCREEN_TOLERANCE = 6  # grey levels
_MIN_SCREEN_FRACTIONS = (0.3, 0.2, 0.2)  # of the perimeter, for each colour of a screen
_MIN_PAPER_LEVEL = 224
_MIN_FIELD_FRACTION = 0.2  # of a white screen. A smaller picture is part of a document


@dataclass(frozen=True)
class FieldOfView:
    """The bounding rectangle of the field of view, resized, and its position in the frame."""

    pixels: Pixels
    mask: Mask
    """True inside the field of view and outside any overlay, of shape (height, width)."""
    left: int
    top: int
    scale: float
    """Pixels of the frame per pixel of `pixels`."""

    def apply_mask(self) -> Pixels:
        """Return `pixels` with black outside `mask`, where processors draw the patient's name."""
        return np.asarray(cv2.copyTo(self.pixels, self.mask.view(np.uint8)))

    def compute_digest(self) -> str:
        """Return the hash that identifies the frame in a bundle's list of training frames."""
        return hashlib.sha256(self.pixels.tobytes()).hexdigest()[:16]

    def resize_to_square(self, side: int) -> Pixels:
        """Return the masked pixels, stretched to the shape (side, side, 3)."""
        # Through twice the side, so that the last step averages pixels and does not alias.
        return resize_image(resize_image(self.apply_mask(), (2 * side, 2 * side)), (side, side))

    def to_frame_coordinates(self, x: int, y: int, size: int) -> tuple[int, int, int]:
        """Return (x, y, size) in pixels of the frame, for a square in `pixels`."""
        return (
            self.left + int(x * self.scale),
            self.top + int(y * self.scale),
            int(size * self.scale),
        )

    def from_frame_coordinates(self, x: int, y: int, size: int) -> tuple[int, int, int]:
        """Return (x, y, size) in `pixels`, for a square in pixels of the frame."""
        return (
            round((x - self.left) / self.scale),
            round((y - self.top) / self.scale),
            round(size / self.scale),
        )


def find_field_of_view(frame: Pixels) -> FieldOfView | None:
    """Return the largest illuminated area, or None if there is none or it is too elongated."""
    step = max(1, round(max(frame.shape[:2]) / _SEARCH_SIZE))
    # With one 3-byte item per pixel, NumPy does not copy the channels one at a time.
    packed = np.ascontiguousarray(frame).view("V3")
    subsampled = packed[::step, ::step].copy().view(np.uint8)
    foreground = _find_foreground(subsampled)
    overlays = find_overlays(subsampled, foreground)
    contour = _find_contour(foreground & ~overlays)
    if contour is None:
        return None
    contour = contour * step
    left, top, width, height = cv2.boundingRect(contour)
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        return None

    scale = float(np.sqrt(width * height)) / FIELD_OF_VIEW_SIZE
    size = round(width / scale), round(height / scale)
    mask = np.zeros(size[::-1], np.uint8)
    cv2.fillConvexPoly(mask, ((contour - (left, top)) / scale).round().astype(np.int32), 1)
    if overlays.any():
        inside = overlays[
            top // step : (top + height) // step + 1, left // step : (left + width) // step + 1
        ]
        mask[cv2.resize(inside.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT) > 0] = 0
    pixels = resize_image(frame[top : top + height, left : left + width], size)
    return FieldOfView(pixels, mask.astype(bool), left, top, scale)


def _find_foreground(pixels: Pixels) -> Mask:
    """Return the mask of what is neither black, a status bar, nor the colour of the screen."""
    brightness = compute_channel_maximum(pixels)
    black_level = min(compute_quantile(brightness[::2, ::2], 0.03), _MAX_BLACK_LEVEL)
    is_content, colours = brightness > black_level + _FOREGROUND_MARGIN, []
    # From the outside in: a screen may have black margins, a title bar and a panel.
    for min_fraction in _MIN_SCREEN_FRACTIONS:
        left, top, width, height = cv2.boundingRect(is_content.view(np.uint8))
        inside = np.s_[top : top + height, left : left + width]
        colour = _find_screen_colour(pixels[inside], is_content[inside], min_fraction)
        if colour is None:
            break
        colours.append(colour)
        margin = 2 * _SCREEN_TOLERANCE
        is_screen = cv2.inRange(pixels, colour - margin, colour + margin) > 0
        is_content = (
            (brightness > 2 * _FOREGROUND_MARGIN) & ~is_screen & (is_content | (len(colours) == 1))
        )
    if colours:
        content = np.asarray(cv2.copyTo(pixels, is_content.view(np.uint8)))
        foreground = _remove_status_bars(content, compute_channel_maximum(content), 0)
        contour = _find_contour(foreground)
        min_area = _MIN_FIELD_FRACTION * foreground.size * (colours[0].min() > _MIN_PAPER_LEVEL)
        if contour is not None and cv2.contourArea(contour) >= min_area:
            return foreground
    return _remove_status_bars(pixels, brightness, black_level + _FOREGROUND_MARGIN)


def _find_screen_colour(pixels: Pixels, is_content: Mask, min_fraction: float) -> np.ndarray | None:
    """Return the colour, not black, that `min_fraction` of the perimeter has in `is_content`."""
    if min(pixels.shape[:2]) < 8:
        return None
    perimeter, is_candidate = (
        np.concatenate([each[2], each[-3], each[:, 2], each[:, -3]])
        for each in (pixels, is_content)
    )
    is_lit = perimeter.max(1) > _MAX_BLACK_LEVEL + _FOREGROUND_MARGIN
    lit = perimeter[is_candidate & is_lit].astype(int)
    if len(lit) < min_fraction * len(perimeter):
        return None
    bins = lit // 16 @ (256, 16, 1)
    colour: np.ndarray = np.median(lit[bins == np.bincount(bins).argmax()], axis=0)
    match_count = (np.abs(lit - colour).max(1) <= _SCREEN_TOLERANCE).sum()
    return colour if match_count >= min_fraction * len(perimeter) else None


def _find_contour(foreground: Mask) -> np.ndarray | None:
    # Morphological opening removes text, which could connect other areas to the field of view.
    side = max(3, min(foreground.shape) // 12) | 1
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    opened = cv2.morphologyEx(foreground.view(np.uint8), cv2.MORPH_OPEN, kernel, borderValue=0)
    contours, _ = cv2.findContours(opened, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return None
    # A field of view is convex, and the hull includes a dark lumen at its edge.
    return cv2.convexHull(max(contours, key=cv2.contourArea))


def _remove_status_bars(pixels: Pixels, brightness: Pixels, black_level: float) -> Mask:
    """Return the mask above `black_level`, without long, dim, uniform runs that are not red."""
    kernel = np.ones((1, 21), np.uint8)
    is_uniform = cv2.morphologyEx(brightness, cv2.MORPH_GRADIENT, kernel) <= 2
    bars = is_uniform & (brightness < 80) & (pixels[..., 0] <= pixels[..., 1])
    return np.asarray((brightness > black_level) & (cv2.dilate(bars.view(np.uint8), kernel) == 0))
