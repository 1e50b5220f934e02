"""Segmenting a field of view into assessable mucosa and artifacts."""

import cv2
import numpy as np

from monai_bundle.frames.field_of_view import FieldOfView
from monai_bundle.frames.image_operations import compute_channel_maximum, compute_quantile
from monai_bundle.frames.pixels import Mask, Pixels

CELL_SIZE = 2
"""A mask has one element (cell) per CELL_SIZE x CELL_SIZE pixels of the field of view."""

_MIN_BRIGHTNESS = 42
_SHADOW_FRACTION = 0.3  # of the well-lit mucosa's brightness
_CAVITY_FRACTION = 0.62  # of the neighbourhood's brightness


class ArtifactMasks:
    """Masks of shape (height // CELL_SIZE, width // CELL_SIZE) for one field of view.

    `border`, `dark`, `inset` and `white` are true on artifacts, and `mucosa` where there is none.
    `brightness` is the 85th percentile of the channel maximum, from 0 to 255.
    """

    def __init__(self, field_of_view: FieldOfView) -> None:
        rows, columns = (side // CELL_SIZE for side in field_of_view.mask.shape)
        height, width = rows * CELL_SIZE, columns * CELL_SIZE
        cropped = field_of_view.pixels[:height, :width]
        cells = np.asarray(cv2.resize(cropped, (columns, rows), interpolation=cv2.INTER_AREA))
        inside = field_of_view.mask[:height:CELL_SIZE, :width:CELL_SIZE]
        smoothed = np.asarray(cv2.blur(cells, (5, 5)))
        brightness = compute_channel_maximum(smoothed)

        self.brightness = compute_quantile(brightness[::4, ::4][inside[::4, ::4]], 0.85)
        dark_threshold = max(_MIN_BRIGHTNESS, _SHADOW_FRACTION * self.brightness)
        self.border = _dilate_mask(~inside, 2)
        self.dark = _dilate_mask(brightness < dark_threshold, 2)
        self.inset = _dilate_mask(_find_inset(cells, inside), 3)
        self.white = _find_glare_and_text(cells)
        self.mucosa = ~(self.border | self.dark | self.inset | self.white)
        self.mucosa &= ~_find_instruments_and_cavities(cells, smoothed, self.mucosa)


def _find_glare_and_text(cells: Pixels) -> Mask:
    """Return the mask of cells that are bright in all channels. Mucosa absorbs at least one."""
    red, green, blue = cv2.split(cells)
    whiteness = cv2.min(cv2.min(red, green), blue)
    strokes = cv2.morphologyEx(whiteness, cv2.MORPH_TOPHAT, _create_kernel(7))
    return _dilate_mask((whiteness > 228) | ((strokes > 55) & (whiteness > 140)), 1)


def _find_inset(cells: Pixels, inside: Mask) -> Mask:
    """Return the mask of a panel that the processor overlays, which is uniform and not red."""
    red, green, blue = cv2.split(cells)
    is_uniform = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, _create_kernel(3)) <= 2
    is_not_red = np.maximum(green, blue) > red.astype(np.int16) + 20
    candidates = is_uniform & is_not_red & (green > 70) & inside
    seeds = cv2.erode(candidates.astype(np.uint8), _create_kernel(15))
    inset = np.zeros_like(inside)
    if seeds.any():
        colour = np.median(cells[seeds > 0], axis=0)
        matching = cv2.inRange(cells, colour - 10, colour + 10)
        contours, _ = cv2.findContours(matching, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        if contours:
            left, top, width, height = cv2.boundingRect(max(contours, key=cv2.contourArea))
            inset[top : top + height, left : left + width] = True
    return inset


def _find_instruments_and_cavities(cells: Pixels, smoothed: Pixels, mucosa: Mask) -> Mask:
    """Return the mask of locally grey or dark cells, such as the shaft, forceps or pylorus."""
    red, _, blue = (channel.astype(np.float32) for channel in cv2.split(smoothed))
    redness = (red - blue) / (red + blue + 1)
    sample = redness[::4, ::4][mucosa[::4, ::4]]
    median_redness = compute_quantile(sample, 0.5) if sample.size else 0.0
    if median_redness < 0.1:  # dye or narrow-band light, in which mucosa itself is grey or dark
        return np.zeros_like(mucosa)
    grey = _erode_mask((redness < min(0.3 * median_redness, 0.08)) & mucosa)
    # Partly dyed mucosa is not red either, but it covers a large area and has texture.
    if grey.mean() > 0.04 and compute_quantile(_measure_texture(cells)[grey], 0.5) > 0.12:
        return np.zeros_like(mucosa)
    cavities = _erode_mask(red < _CAVITY_FRACTION * cv2.blur(red, (49, 49))) & mucosa
    return _dilate_mask(grey | cavities, 4)


def _measure_texture(cells: Pixels) -> np.ndarray:
    green = cells[..., 1]
    gradient = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, _create_kernel(3))
    return np.asarray(gradient / (green + 20.0))


def _dilate_mask(mask: Mask, radius: int) -> Mask:
    return np.asarray(cv2.dilate(mask.astype(np.uint8), _create_kernel(2 * radius + 1)) > 0)


def _erode_mask(mask: Mask) -> Mask:
    return np.asarray(cv2.erode(mask.astype(np.uint8), _create_kernel(3)) > 0)


def _create_kernel(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)
