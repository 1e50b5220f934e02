"""Array types and size limits for decoded images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_bundle.core.errors import UnreadableImageError

Pixels = NDArray[Any]
"""uint8 RGB of shape (height, width, 3), or a stack of those. OpenCV's stubs drop the dtype."""

Mask = NDArray[np.bool_]

MAX_PIXELS = 40_000_000  # 8K video has 33 million
MAX_FRAMES = 500_000  # over two hours of video


def check_image_size(width: int, height: int) -> None:
    """Raise UnreadableImageError if the image has more than MAX_PIXELS pixels."""
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(
            f"it has {width}x{height} pixels, over the limit of {MAX_PIXELS:,}"
        )
