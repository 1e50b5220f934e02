"""Decoding image files. The format is detected from the content, not the name."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image, UnidentifiedImageError

from monai_bundle.core.errors import ResourceError, UnreadableImageError, is_resource_error
from monai_bundle.frames.dicom import open_dicom_source
from monai_bundle.frames.dicom_file import is_dicom_file
from monai_bundle.frames.jpeg import START_OF_IMAGE, JpegStream
from monai_bundle.frames.pixels import Pixels, check_image_size
from monai_bundle.frames.source import DecodedFrame, FrameSource

RASTER_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")

_SEGMENT_SECONDS = 2
_MIN_SEGMENTS, _MAX_SEGMENTS = 8, 200
_CANDIDATES_PER_SEGMENT = 6
_MAX_CANDIDATES = 800


@dataclass(frozen=True)
class Frame:
    """One decoded frame of a file."""

    number: int
    """Counted from 1, as DICOM does."""
    pixels: Pixels
    segment: int = 0
    """The index of the part of the file that it may represent."""
    device: str = ""
    is_interlaced: bool = False
    """Whether the stream says so."""

    @property
    def digest(self) -> str:
        """A hash that is equal for frames with exactly equal decoded pixels."""
        digest = xxhash.xxh3_128(repr(self.pixels.shape).encode())
        digest.update(np.ascontiguousarray(self.pixels).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class DamagedFrame:
    """A frame that does not decode, in a file where others do."""

    number: int
    segment: int

    @property
    def digest(self) -> str:
        return f"damaged-{self.number}"


def load_candidates(path: Path) -> Iterator[Frame | DamagedFrame]:
    """Yield a few frames of each segment of the file. Raises UnreadableImageError.

    A video has a segment for each _SEGMENT_SECONDS, and a series of captures one for each frame.
    """

    def sample_indices(source: FrameSource) -> list[int]:
        candidate_count = _count_segments(source) * _CANDIDATES_PER_SEGMENT
        return source.sample_indices(min(candidate_count, _MAX_CANDIDATES))

    return _load_frames(path, sample_indices)


def load_frames(path: Path, max_count: int) -> Iterator[Frame | DamagedFrame]:
    """Yield at most `max_count` evenly spaced frames. Raises UnreadableImageError."""
    return _load_frames(path, lambda source: source.sample_indices(max_count))


def load_numbered_frame(path: Path, number: int) -> Frame:
    """Return frame `number`, counted from 1. Raises UnreadableImageError."""

    def list_indices(source: FrameSource) -> list[int]:
        if not 1 <= number <= source.frame_count:
            raise UnreadableImageError(f"it has no frame {number}")
        return [number - 1]

    (frame,) = _load_frames(path, list_indices)
    assert isinstance(frame, Frame)
    return frame


def load_frame(path: Path, number: int = 1) -> Pixels:
    """Return frame `number`, from 1, of shape (height, width, 3). Raises UnreadableImageError."""
    return load_numbered_frame(path, number).pixels


def _load_frames(
    path: Path, list_indices: Callable[[FrameSource], list[int]]
) -> Iterator[Frame | DamagedFrame]:
    with _translate_decoding_errors(), _open_source(path) as source:
        indices, segment_count = list_indices(source), _count_segments(source)
        decoded_frames = source.decode_frames(indices)
        decoded = next(decoded_frames, None)
        if decoded is None:
            raise UnreadableImageError("its frames are damaged")
        for index in indices:
            while decoded and decoded.frame_index < index:
                decoded = next(decoded_frames, None)
            segment = index * segment_count // source.frame_count
            if decoded and decoded.frame_index == index:
                yield Frame(
                    index + 1, decoded.pixels, segment, source.device, decoded.is_interlaced
                )
            else:
                yield DamagedFrame(index + 1, segment)


def _count_segments(source: FrameSource) -> int:
    frames_per_segment = _SEGMENT_SECONDS * source.frame_rate if source.frame_rate else 1
    segment_count = math.ceil(source.frame_count / frames_per_segment)
    return min(max(segment_count, _MIN_SEGMENTS), _MAX_SEGMENTS)


class _RasterSource(FrameSource):
    """A single-frame file in one of RASTER_FORMATS."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def decode_frames(self, indices: Sequence[int]) -> Iterator[DecodedFrame]:
        with self._path.open("rb") as file:
            if file.read(len(START_OF_IMAGE)) == START_OF_IMAGE:
                pixels = JpegStream.from_bytes(START_OF_IMAGE + file.read()).decode()
                yield DecodedFrame(0, pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2))
                return
            with Image.open(file, formats=RASTER_FORMATS) as image:
                check_image_size(*image.size)
                yield DecodedFrame(0, np.asarray(image.convert("RGB")))


@contextmanager
def _open_source(path: Path) -> Iterator[FrameSource]:
    if is_dicom_file(path):
        with open_dicom_source(path) as source:
            yield source
    else:
        yield _RasterSource(path)


@contextmanager
def _translate_decoding_errors() -> Iterator[None]:
    try:
        yield
    except UnreadableImageError, ResourceError:
        raise
    except MemoryError as error:
        raise ResourceError("There is not enough memory to decode the image.") from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("it is neither a picture nor a DICOM file") from error
    except (FileNotFoundError, PermissionError) as error:
        raise UnreadableImageError(f"its file cannot be opened ({error.strerror})") from error
    except Exception as error:  # decoders raise many exception types on damaged input
        if isinstance(error, OSError) and is_resource_error(error):
            raise ResourceError(f"The image cannot be read now: {error.strerror}.") from error
        message = " ".join(str(error).split()) or type(error).__name__
        raise UnreadableImageError(f"it is damaged or not supported ({message})") from error
