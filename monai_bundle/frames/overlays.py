"""Finding a picture-in-picture, or another rectangle that a processor draws over the field of view.

Tissue has no long edges that are exactly horizontal and vertical and meet in a corner.
"""

from itertools import product

import cv2
import numpy as np

from monai_bundle.frames.image_operations import compute_channel_maximum
from monai_bundle.frames.pixels import Mask, Pixels

_MIN_STEP = 8  # grey levels above the steps beside an edge
_ARM_FRACTION = 0.08  # of the frame's shorter side: the length of edge that makes a corner
_MIN_ARM_EDGE_FRACTION = 0.55  # above that of the parallel lines, which texture also has
_MAX_CORNERS = 16  # for each direction
_GAP_PENALTY = 0.25  # for a pixel of a side without an edge, against 1 for one with
# Of a side's length beside the foreground. A corner on the picture's border may be an instrument's.
_MIN_INNER_EDGE_FRACTION, _MIN_BORDER_EDGE_FRACTION = 0.35, 0.8
_MAX_OPEN_FRACTION = 0.5  # of a far side, where tissue continues across it
_MIN_FOREGROUND_FRACTION = 0.2  # of a rectangle's last row and column
_MAX_AREA_FRACTION = 0.4  # of the foreground. Anything larger is the main picture
_MAX_ASPECT_RATIO = 2.5
_MIN_SEAM_FRACTION = 0.45  # of the foreground's height
_MAX_HEIGHT_RATIO = 0.8
_MIN_AREA_FRACTION = 0.03
_MARGIN = 2
_FLIPS = list(product((slice(None), slice(None, None, -1)), repeat=2))


def find_overlays(pixels: Pixels, foreground: Mask) -> Mask:
    """Return the mask of the smaller pictures and panels on or against `foreground`."""
    overlays = np.zeros_like(foreground)
    arm_length = round(_ARM_FRACTION * min(foreground.shape))
    if arm_length <= 4 * _MARGIN:
        return overlays
    horizontal, horizontal_arms = _find_horizontal_edges(pixels, arm_length)
    vertical, vertical_arms = map(
        cv2.transpose, _find_horizontal_edges(cv2.transpose(pixels), arm_length)
    )
    overlays[:, _find_side_picture(foreground, vertical)] = True
    if min(horizontal_arms.max(), vertical_arms.max()) <= 255 * _MIN_ARM_EDGE_FRACTION:
        return overlays
    for flip in _FLIPS:
        # In the flipped views, each corner is a top left one.
        for top, left in _find_corners(horizontal_arms[flip], vertical_arms[flip], arm_length):
            if not overlays[flip][top, left]:
                edges = horizontal[flip], vertical[flip]
                rectangle = _find_rectangle(foreground[flip], *edges, top, left, arm_length)
                overlays[flip][rectangle] = True
    return overlays


def _find_horizontal_edges(pixels: Pixels, arm_length: int) -> tuple[Pixels, Pixels]:
    """Return 255 on edges and 0 elsewhere, and the strength of the arm centred on each pixel."""
    steps = compute_channel_maximum(cv2.absdiff(pixels[2:], pixels[:-2]))
    beside = cv2.addWeighted(steps[:-4], 0.75, steps[4:], 0.75, _MIN_STEP)
    edges = _pad_rows(cv2.compare(steps[2:-2], beside, cv2.CMP_GT), 3)
    arms = cv2.blur(edges, (arm_length | 1, 1))
    return edges, _pad_rows(cv2.subtract(arms[3:-3], cv2.max(arms[:-6], arms[6:])), 3)


def _pad_rows(values: Pixels, row_count: int) -> Pixels:
    return np.asarray(cv2.copyMakeBorder(values, row_count, row_count, 0, 0, cv2.BORDER_CONSTANT))


def _find_side_picture(foreground: Mask, vertical: Pixels) -> slice:
    """Return the columns of a smaller picture that touches the straight side of the main one."""
    column_counts = np.count_nonzero(foreground, axis=0)
    fractions = np.cumsum(column_counts) / max(column_counts.sum(), 1)
    smaller_fractions = np.minimum(fractions, 1 - fractions)
    is_between = (smaller_fractions >= _MIN_AREA_FRACTION) & (
        smaller_fractions <= _MAX_AREA_FRACTION
    )
    edge_counts = np.count_nonzero(vertical, axis=0) * is_between
    seam = int(np.argmax(edge_counts))
    if edge_counts[seam] <= _MIN_SEAM_FRACTION * column_counts.max():
        return slice(0)
    # An instrument may be as straight, but the picture is as high on both sides of it.
    heights = column_counts[max(seam - 2 * _MARGIN, 0)], column_counts[: seam + 2 * _MARGIN + 1][-1]
    if min(heights) > _MAX_HEIGHT_RATIO * max(heights):
        return slice(0)
    return slice(seam) if fractions[seam] < 0.5 else slice(seam + 1, None)


def _find_corners(horizontal_arms: Pixels, vertical_arms: Pixels, arm_length: int) -> np.ndarray:
    """Return the (row, column) of the clearest top left corners, of shape (n_corners, 2)."""
    half = arm_length // 2
    strengths = np.asarray(
        cv2.min(
            horizontal_arms[:-arm_length, half : half - arm_length],
            vertical_arms[half : half - arm_length, :-arm_length],
        )
    ).ravel()
    indices = np.flatnonzero(strengths > int(255 * _MIN_ARM_EDGE_FRACTION))
    strongest = indices[np.argsort(strengths[indices], kind="stable")[::-1][:_MAX_CORNERS]]
    return np.column_stack(np.divmod(strongest, horizontal_arms.shape[1] - arm_length))


def _find_rectangle(
    foreground: Mask, horizontal: Pixels, vertical: Pixels, top: int, left: int, arm_length: int
) -> tuple[slice, slice]:
    """Return the rows and columns of the overlay with this top left corner. They may be empty."""
    top_edge, above = horizontal[top, left:] > 0, foreground[max(top - _MARGIN, 0), left:]
    left_edge, before = vertical[top:, left] > 0, foreground[top:, max(left - _MARGIN, 0)]
    rows = slice(top, top + _measure_side(left_edge, before))
    columns = slice(left, left + _measure_side(top_edge, above))
    bottom = _find_closed_row(horizontal[:, columns], foreground[:, columns], rows)
    right = _find_closed_row(vertical[rows].T, foreground[rows].T, columns)

    inside = foreground[top:bottom, left:right]
    height, width = (
        len(np.trim_zeros(inside.mean(axis) > _MIN_FOREGROUND_FRACTION, "b")) for axis in (1, 0)
    )
    inner_arm_count = sum(side[:arm_length].mean() > 0.5 for side in (above, before))
    min_fraction = _MIN_INNER_EDGE_FRACTION if inner_arm_count == 2 else _MIN_BORDER_EDGE_FRACTION
    is_overlay = (
        inner_arm_count > 0
        and max(height, width, 4 * arm_length) <= _MAX_ASPECT_RATIO * min(height, width)
        and np.count_nonzero(inside) <= _MAX_AREA_FRACTION * np.count_nonzero(foreground)
        and top_edge[:width].sum() >= min_fraction * above[:width].sum()
        and left_edge[:height].sum() >= min_fraction * before[:height].sum()
    )
    if not is_overlay:
        return slice(0), slice(0)
    return slice(max(top - 1, 0), bottom + 1), slice(max(left - 1, 0), right + 1)


def _measure_side(is_edge: Mask, is_beside_foreground: Mask) -> int:
    """Return the visible length of a side. Beside the background, a side needs no edge."""
    evidence = np.cumsum(np.where(is_edge, 1, -_GAP_PENALTY * is_beside_foreground))
    return len(evidence) - int(np.argmax(evidence[::-1]))


def _find_closed_row(edges: Pixels, foreground: Mask, visible_rows: slice) -> int:
    """Return the first row at or below `visible_rows`' end that tissue does not continue across."""
    width = np.count_nonzero(foreground[visible_rows].mean(0) > _MIN_FOREGROUND_FRACTION)
    start: int = max(visible_rows.stop - _MARGIN, 0)
    is_closed = (foreground[start:] & (edges[start:] == 0)).sum(1) <= _MAX_OPEN_FRACTION * width
    return start + max(int(np.argmax(is_closed)), _MARGIN) if is_closed.any() else len(edges)
