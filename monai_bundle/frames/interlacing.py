"""Removing the combing of interlaced frames, whose two fields were captured at different times."""

import cv2
import numpy as np

from monai_bundle.frames.pixels import Pixels

# Of the difference between adjacent rows to that between the rows of one field. It is at most 1 in
# a progressive frame, where only noise reaches that.
_COMBING_RATIO = 1.05
_FLAGGED_COMBING_RATIO = 0.8
_COLUMN_STEP = 16
# A six-tap filter, as in H.264. Averaging two rows would blur the texture that the model reads.
_MIDPOINT_KERNEL = np.array([[1], [-5], [20], [20], [-5], [1]]) / 32


def remove_combing(pixels: Pixels, *, is_flagged: bool) -> Pixels:
    """Return `pixels`, with the odd rows interpolated from the even ones if they are combed.

    `is_flagged` is whether the stream says that it is interlaced. Capture devices often do not.
    """
    if len(pixels) < 4:
        return pixels
    green = np.ascontiguousarray(pixels[:, ::_COLUMN_STEP, 1])
    adjacent, same_field = (
        cv2.norm(green[:-2], each, cv2.NORM_L1) for each in (green[1:-1], green[2:])
    )
    if adjacent <= (_FLAGGED_COMBING_RATIO if is_flagged else _COMBING_RATIO) * same_field:
        return pixels
    output = pixels.copy()
    midpoints = cv2.filter2D(
        pixels[::2], -1, _MIDPOINT_KERNEL, anchor=(0, 2), borderType=cv2.BORDER_REPLICATE
    )
    output[1::2] = midpoints[: len(pixels) // 2]
    return output
