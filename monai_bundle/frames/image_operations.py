"""Resizing and statistics that several preprocessing steps share."""

import cv2
import numpy as np

from monai_bundle.frames.pixels import Pixels


def resize_image(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Return `pixels` resized to `size`, which is (width, height), without aliasing."""
    # OpenCV's area filter is only fast for a factor of two, so halve repeatedly.
    while pixels.shape[1] >= 1.9 * size[0] and min(pixels.shape[:2]) > 1:
        height, width = pixels.shape[0] // 2, pixels.shape[1] // 2
        cropped = pixels[: 2 * height, : 2 * width]
        pixels = np.asarray(cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA))
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR))


def limit_image_size(pixels: Pixels, longest_side: int) -> Pixels:
    """Return `pixels` scaled down, if needed, so that no side exceeds `longest_side` pixels."""
    scale = min(1.0, longest_side / max(pixels.shape[:2]))
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    return resize_image(pixels, (width, height))


def compute_channel_maximum(pixels: Pixels) -> Pixels:
    """Return the maximum of red, green and blue, of shape (height, width)."""
    red, green, blue = cv2.split(pixels)
    return np.asarray(cv2.max(cv2.max(red, green), blue))


def compute_quantile(values: np.ndarray, fraction: float) -> float:
    """Return the element of `values` that is nearest to the quantile `fraction`, from 0 to 1."""
    # Sorting float32 is several times faster than np.quantile.
    sorted_values = np.sort(values.astype(np.float32), axis=None)
    return float(sorted_values[round(fraction * (values.size - 1))])
