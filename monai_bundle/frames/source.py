"""The interface of a file's frames, whatever their encoding."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from monai_bundle.frames.pixels import Pixels

DEFAULT_FRAME_RATE = 25.0
MIN_FRAME_FRACTION = 0.9
"""Of the declared frames. Recorders often derive their count from a rounded duration."""


class DecodedFrame(NamedTuple):
    """The pixels of the frame at a zero-based index."""

    frame_index: int
    pixels: Pixels
    is_interlaced: bool = False


class FrameSource(ABC):
    """The frames of an open file. `frame_count` is what it holds, not what its header says."""

    frame_count = 1
    frame_rate: float | None = None
    """In frames per second. None if the frames are separate captures."""
    is_complete = False
    """Whether the stream's own index shows that no frame is missing."""
    device = ""

    @abstractmethod
    def decode_frames(self, indices: Sequence[int]) -> Iterator[DecodedFrame]:
        """Yield the frames at the ascending `indices`, except for damaged ones."""

    def sample_indices(self, max_count: int) -> list[int]:
        """Return the ascending indices of at most `max_count` evenly spaced frames."""
        return sample_evenly(range(self.frame_count), max_count)


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced `items`, including the first and the last."""
    positions = np.linspace(0, len(items) - 1, min(len(items), max_count)).round()
    return [items[int(position)] for position in positions]
