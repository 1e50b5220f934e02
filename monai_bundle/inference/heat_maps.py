"""Drawing region probabilities on a frame."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from monai_bundle.core.results import Region
from monai_bundle.frames.field_of_view import find_field_of_view
from monai_bundle.frames.pixels import Pixels

# RGB colours that do not occur in mucosa.
NEGATIVE_COLOUR, POSITIVE_COLOUR = (0, 110, 255), (225, 255, 0)

_MAX_OPACITY = 0.45
_CELL_SIZE = 4  # pixels per side of a heat map cell


def draw_heat_map(frame: Pixels, regions: Sequence[Region]) -> Pixels:
    """Return `frame` tinted blue for low probabilities and yellow-green for high ones.

    The tint is transparent at a probability of 0.5, and outside the regions.
    """
    height, width = frame.shape[:2]
    sums, counts = np.zeros((2, height // _CELL_SIZE + 1, width // _CELL_SIZE + 1), np.float32)
    for region in regions:
        x, y, size = region.x // _CELL_SIZE, region.y // _CELL_SIZE, region.size // _CELL_SIZE
        sums[y : y + size, x : x + size] += np.float64(2 * region.probability - 1)
        counts[y : y + size, x : x + size] += 1
    heat = cv2.GaussianBlur(sums / np.maximum(counts, 1), (0, 0), max(width / _CELL_SIZE / 80, 1))
    opacity = _MAX_OPACITY * np.abs(heat)
    palette = np.array([NEGATIVE_COLOUR, POSITIVE_COLOUR], np.float32)
    tint = opacity[..., None] * palette.take(heat > 0, axis=0)
    # uint8 from here on, which is faster at the frame's full resolution.
    overlay, transparency = (
        cv2.resize(cv2.convertScaleAbs(cells), (width, height))
        for cells in (tint, 255 * (1 - opacity))
    )
    background = cv2.multiply(frame, cv2.merge([transparency] * 3), scale=1 / 255)
    return np.asarray(cv2.add(background, overlay))


def draw_regions(frame: Pixels, regions: Sequence[Region]) -> Pixels:
    """Return a copy of `frame` with each region's outline, coloured by its probability."""
    image = frame.copy()
    for region in regions:
        corners = (region.x, region.y), (region.x + region.size, region.y + region.size)
        colour = POSITIVE_COLOUR if region.probability > 0.5 else NEGATIVE_COLOUR
        cv2.rectangle(image, *corners, colour, max(1, region.size // 80))
    return image


def draw_cropped_heat_map(frame: Pixels, regions: Sequence[Region]) -> Pixels:
    """Return the heat map of the masked field of view, or of the whole frame if it has none."""
    field_of_view = find_field_of_view(frame)
    if field_of_view is None:
        return draw_heat_map(frame, regions)
    transformed_regions = [
        Region(
            *field_of_view.from_frame_coordinates(region.x, region.y, region.size),
            region.probability,
        )
        for region in regions
    ]
    heat_map = draw_heat_map(field_of_view.pixels, transformed_regions)
    return replace(field_of_view, pixels=heat_map).apply_mask()
