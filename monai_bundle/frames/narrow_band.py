"""A colour rule for narrow-band frames whose mean colour is that of pale mucosa in white light.

Narrow-band imaging displays one signal as both green and blue. So their ratio is nearly constant,
and fine detail changes it much less than it changes the ratio of red to green.
"""

import cv2
import numpy as np

from monai_bundle.frames.image_operations import compute_channel_maximum, compute_quantile
from monai_bundle.frames.pixels import Pixels

# Redness is log(red / green), and yellowness is log(green / blue).
_MAX_REDNESS = 0.5
_MIN_YELLOWNESS, _MAX_YELLOWNESS = 0.08, 0.35
_MAX_YELLOWNESS_RANGE = 0.12
_MAX_DETAIL_RATIO = 0.6
_MIN_BRIGHTNESS, _MAX_BRIGHTNESS = 38, 237
_MIN_PIXEL_COUNT = 100
_LOG_TABLE = np.log(np.arange(256, dtype=np.float32) + 8)


def has_narrow_band_colours(thumbnail: Pixels) -> bool:
    """Return whether a square thumbnail of a field of view has the colours of narrow-band light."""
    side = len(thumbnail)
    disc = cv2.circle(np.zeros((side, side), np.uint8), (side // 2,) * 2, side * 46 // 100, 1, -1)
    brightness = compute_channel_maximum(thumbnail)
    mask = (disc > 0) & (brightness > _MIN_BRIGHTNESS) & (brightness < _MAX_BRIGHTNESS)
    mask[1::2] = mask[:, 1::2] = False  # a quarter of the pixels is enough
    if mask.sum() < _MIN_PIXEL_COUNT:
        return False
    red, green, blue = cv2.split(cv2.LUT(thumbnail, _LOG_TABLE))
    redness, yellowness = red - green, green - blue

    def measure_detail(ratios: np.ndarray) -> float:
        return _measure_range((ratios - cv2.GaussianBlur(ratios, (0, 0), 2))[mask])

    return (
        compute_quantile(redness[mask], 0.5) < _MAX_REDNESS
        and _MIN_YELLOWNESS < compute_quantile(yellowness[mask], 0.5) < _MAX_YELLOWNESS
        and _measure_range(yellowness[mask]) < _MAX_YELLOWNESS_RANGE
        and measure_detail(yellowness) < _MAX_DETAIL_RATIO * measure_detail(redness)
    )


def _measure_range(values: np.ndarray) -> float:
    return compute_quantile(values, 0.85) - compute_quantile(values, 0.15)
