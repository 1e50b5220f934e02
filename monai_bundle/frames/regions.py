"""Region placement: evenly spaced anchors, each moved to the nearest unobstructed mucosa."""

import cv2
import numpy as np
from numpy.typing import NDArray

from monai_bundle.core.constants import REGION_COUNT, REGION_SIZE
from monai_bundle.frames.artifacts import CELL_SIZE, ArtifactMasks
from monai_bundle.frames.pixels import Mask

_GRID_STEP = 12  # between candidate positions, in pixels of the field of view
_MAX_OBSTRUCTED_FRACTION = 0.2
# Costs are in pixels of distance from the anchor: 1% of glare or shadow costs 60.
_OBSTRUCTION_COST = 6000
_PROXIMITY_COST = 220
_PROXIMITY_RADIUS = 40


def place_regions(masks: ArtifactMasks) -> NDArray[np.intp] | None:
    """Return the regions' top left corners, or None if fewer than REGION_COUNT positions fit.

    The corners are (x, y) in pixels of the field of view, of shape (REGION_COUNT, 2).
    """
    rows, columns = masks.border.shape
    side = REGION_SIZE // CELL_SIZE
    x_offsets, y_offsets = (_compute_grid_offsets(cells - side) for cells in (columns, rows))
    x, y = (axis.ravel() for axis in np.meshgrid(x_offsets, y_offsets))

    def compute_coverage(mask: Mask) -> np.ndarray:
        sums = cv2.integral(mask.astype(np.uint8))
        area = sums[y + side, x + side] - sums[y, x + side] - sums[y + side, x] + sums[y, x]
        return np.asarray(area / side**2)

    obstructed_fraction = compute_coverage(~masks.mucosa)
    is_allowed = (compute_coverage(masks.border | masks.inset) == 0) & (
        obstructed_fraction <= _MAX_OBSTRUCTED_FRACTION
    )
    if is_allowed.sum() < REGION_COUNT:
        return None

    corners = np.column_stack([x, y])[is_allowed] * CELL_SIZE
    points = corners @ np.array([1, 1j])
    cost = _OBSTRUCTION_COST * obstructed_fraction[is_allowed]
    selected = []
    for anchor in _compute_anchors((columns - side) * CELL_SIZE, (rows - side) * CELL_SIZE):
        index = int(np.argmin(cost + np.abs(points - anchor)))
        selected.append(index)
        distances = np.abs(points - points[index])
        cost += _PROXIMITY_COST * np.exp(-((distances / _PROXIMITY_RADIUS) ** 2))
        cost[index] = np.inf
    return np.asarray(corners[selected])


def _compute_grid_offsets(max_offset: int) -> np.ndarray:
    """Return evenly spaced offsets in cells, centred in the range from 0 to `max_offset`."""
    step = _GRID_STEP // CELL_SIZE
    return np.arange(max_offset % step // 2, max_offset + 1, step)


def _compute_anchors(width: int, height: int) -> np.ndarray:
    """Return REGION_COUNT points x + iy on a Vogel spiral, which covers an ellipse evenly."""
    index = np.arange(REGION_COUNT)
    spiral = np.sqrt((index + 0.5) / REGION_COUNT) * np.exp(1j * index * np.pi * (3 - np.sqrt(5)))
    return np.asarray((1 + spiral.real) * width / 2 + 1j * (1 + spiral.imag) * height / 2)
