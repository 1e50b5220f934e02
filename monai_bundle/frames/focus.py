"""Measuring defocus and motion blur."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from monai_bundle.frames.artifacts import CELL_SIZE, ArtifactMasks
from monai_bundle.frames.field_of_view import FieldOfView

_SMOOTHING_KERNEL = cv2.getGaussianKernel(7, 0.7)
_SAMPLE_SPACING = 2 * CELL_SIZE
_MARGIN_CELLS = 5  # so that no finite difference reaches the border
# (dy, dx), the fine and the coarse step (about 2 and 8 pixels), and a weight that compensates for
# the diagonals' shorter fine step.
_DIRECTIONS = (((0, 1), 2, 8, 1.0), ((1, 0), 2, 8, 1.0), ((1, 1), 1, 6, 1.7), ((1, -1), 1, 6, 1.7))


class FocusMetrics(NamedTuple):
    """Each is of the worst of four directions, because motion blurs only one."""

    detail: float
    """Fine contrast in percent of the brightness. Near zero under heavy blur."""
    sharpness: float
    """The ratio of fine to coarse contrast. Its normal range depends on the endoscope."""
    isotropy: float
    """The ratio of the lowest to the highest fine contrast. Low in a motion smear."""


def measure_focus(field_of_view: FieldOfView, masks: ArtifactMasks) -> FocusMetrics:
    """Return the focus of the green channel, or zeros if no illuminated pixel can be sampled."""
    green = cv2.sepFilter2D(
        cv2.extractChannel(field_of_view.pixels, 1),
        cv2.CV_32F,
        _SMOOTHING_KERNEL,
        _SMOOTHING_KERNEL,
    )
    outside = (masks.border | masks.inset).astype(np.uint8)
    near_outside = cv2.dilate(outside, np.ones((2 * _MARGIN_CELLS + 1,) * 2, np.uint8)) > 0
    sampled_cells = slice(_MARGIN_CELLS, -_MARGIN_CELLS, 2)
    is_usable = ~(near_outside | masks.dark)[sampled_cells, sampled_cells]
    if not (sample_count := np.count_nonzero(is_usable)):
        return FocusMetrics(0.0, 0.0, 0.0)
    mask = is_usable.astype(np.uint8)
    margin = _MARGIN_CELLS * CELL_SIZE

    def sample_pixels(dy: int, dx: int) -> np.ndarray:
        shifted = green[margin + dy :: _SAMPLE_SPACING, margin + dx :: _SAMPLE_SPACING]
        return shifted[: mask.shape[0], : mask.shape[1]]

    doubled_centres = 2 * sample_pixels(0, 0)

    def measure_contrast(dy: int, dx: int) -> float:
        """Return the root mean square of the second difference."""
        neighbour_sums = sample_pixels(dy, dx) + sample_pixels(-dy, -dx)
        return cv2.norm(neighbour_sums, doubled_centres, mask=mask) / math.sqrt(sample_count)

    fine_contrasts, ratios = [], []
    for (dy, dx), fine, coarse, weight in _DIRECTIONS:
        fine_contrasts.append(weight * measure_contrast(fine * dy, fine * dx))
        ratios.append(fine_contrasts[-1] / (measure_contrast(coarse * dy, coarse * dx) + 1e-6))
    brightness = cv2.mean(doubled_centres, mask)[0] / 2
    return FocusMetrics(
        detail=100 * min(fine_contrasts) / (brightness + 1),
        sharpness=min(ratios),
        isotropy=min(fine_contrasts) / (max(fine_contrasts) + 1e-6),
    )
