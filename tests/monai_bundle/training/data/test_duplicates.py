"""The thumbnails by which copies of a frame are recognised."""

from dataclasses import replace

import numpy as np
import pytest

from monai_bundle.frames.field_of_view import FieldOfView
from monai_bundle.frames.image_operations import resize_image
from monai_bundle.training.data.duplicates import compute_thumbnail

BOX = np.s_[300:, :200]


def build_field_of_view(seed):
    """Return a field of view with a random texture of low contrast."""
    texture = np.random.default_rng(seed).integers(170, 190, (32, 32, 3), np.uint8)
    return FieldOfView(resize_image(texture, (512, 512)), np.ones((512, 512), bool), 0, 0, 1.0)


def add_box(field_of_view, colour, is_masked):
    pixels, mask = field_of_view.pixels.copy(), field_of_view.mask.copy()
    pixels[BOX], mask[BOX] = colour, not is_masked
    return replace(field_of_view, pixels=pixels, mask=mask)


@pytest.mark.parametrize(
    "box", [((0, 0, 0), False), ((0, 90, 70), True)], ids=["redacted text", "overlay"]
)
def test_compute_thumbnail_ignores_box_that_different_frames_share(box):
    first, second = (compute_thumbnail(add_box(build_field_of_view(seed), *box)) for seed in (1, 2))
    assert abs(first @ second) < 0.3
    assert first @ compute_thumbnail(build_field_of_view(1)) > 0.9
