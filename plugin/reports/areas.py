"""Merges a frame's positive regions into areas, because many overlapping boxes are unreadable."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from monai_bundle.core.results import Region


@dataclass(frozen=True)
class PositiveArea:
    """A connected set of positive regions, with their mean probability."""

    outline: np.ndarray
    """(x, y) vertices in pixels, of shape (n_vertices + 1, 2). The last repeats the first."""
    probability: float


def merge_positive_regions(regions: Sequence[Region]) -> list[PositiveArea]:
    """Return the connected areas that `regions` cover, the most probable first."""
    if not regions:
        return []
    # Only the rows and columns on either side of an edge, which is far fewer than a frame has.
    spans = np.array(
        [
            [(region.x, region.x + region.size), (region.y, region.y + region.size)]
            for region in regions
        ],
        np.int32,
    )
    xs, ys = (np.union1d(edges - 1, edges) for edges in spans.swapaxes(0, 1))
    mask = np.zeros((len(ys), len(xs)), np.uint8)
    for x_span, y_span in spans:
        mask[slice(*ys.searchsorted(y_span)), slice(*xs.searchsorted(x_span))] = 1

    areas = []
    for grid_contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        columns, rows = grid_contour.astype(int).reshape(-1, 2).T
        contour = np.column_stack([xs[columns], ys[rows]])
        probabilities = [
            region.probability
            for region in regions
            if cv2.pointPolygonTest(contour, (region.x, region.y), False) >= 0
        ]
        # DICOM counts from a pixel's corner.
        corners = cv2.approxPolyDP(contour, 1.5, True)[:, 0] + 0.5
        areas.append(PositiveArea(np.vstack([corners, corners[:1]]), float(np.mean(probabilities))))
    return sorted(areas, key=lambda area: -area.probability)
