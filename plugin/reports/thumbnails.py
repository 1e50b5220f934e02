"""A frame's field of view, reduced, with the contours of its positive areas."""

from collections.abc import Sequence

import cv2
import numpy as np

from monai_bundle.frames.field_of_view import find_field_of_view
from monai_bundle.frames.image_operations import resize_image
from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.heat_maps import POSITIVE_COLOUR
from plugin.reports.areas import PositiveArea

_CONTOUR_WIDTH = 2  # pixels of the thumbnail


def draw_thumbnail(
    frame: Pixels, areas: Sequence[PositiveArea], max_size: tuple[int, int], *, crop: bool
) -> Pixels:
    """Return `frame` scaled to fit `max_size` (width, height), with a contour around each area.

    With `crop`, it shows only the field of view, if the frame has one. The mucosa is not tinted,
    because the reader must judge its colour and vessels.
    """
    pixels, origin, scale = frame, (0, 0), 1.0
    if crop and (field_of_view := find_field_of_view(frame)):
        pixels = field_of_view.apply_mask()
        origin, scale = (field_of_view.left, field_of_view.top), field_of_view.scale
    height, width = pixels.shape[:2]
    zoom = min(max_size[0] / width, max_size[1] / height)
    thumbnail = resize_image(pixels, (max(1, int(width * zoom)), max(1, int(height * zoom))))
    contours = [((area.outline - origin) * zoom / scale).astype(np.int32) for area in areas]
    cv2.polylines(thumbnail, contours, True, POSITIVE_COLOUR, _CONTOUR_WIDTH)
    return thumbnail
