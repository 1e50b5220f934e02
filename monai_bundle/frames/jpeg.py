"""JPEG is decoded directly: pydicom's plugins are five times slower and get some colours wrong.

Decoding is strict, because by default libjpeg fills the rest of a truncated stream with grey. It
reports only its first warning, so harmless faults are repaired, and the result is decoded strictly.
Markers are those of ISO/IEC 10918-1 annex B.
"""

import re
from dataclasses import dataclass
from typing import Self

import simplejpeg

from monai_bundle.frames.pixels import Pixels, check_image_size

START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_SEQUENTIAL_FRAMES, _LOSSLESS_FRAME, _JPEG_LS_FRAME = (0xC0, 0xC1), 0xC3, 0xF7
_PROGRESSIVE_FRAME = 0xC2
_FRAME_MARKERS = {*range(0xC0, 0xD0), _JPEG_LS_FRAME} - {0xC4, 0xC8, 0xCC}
_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE}

_SEGMENT_START = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
# A scan of one component that ends at its last coefficient, with full precision (G.1.1.1).
_LAST_SCAN = re.compile(rb"\xff\xda\x00\x08\x01(.)..\x3f[\x00\x10]", re.DOTALL)
_RESTART_PADDING = re.compile(rb"(?<![\x00\xff])\x00++(?=\xff+[\xd0-\xd7])")
_SURPLUS_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0x(d[0-79])")
# More surplus than this means that the decoder lost its position, unless it is all padding.
_MAX_SURPLUS_BYTES = 32

_JFIF_SEGMENT = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
# An Adobe APP14 segment whose last byte says "no colour transform" (ISO/IEC 10918-6).
_ADOBE_RGB_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


@dataclass(frozen=True)
class JpegStream:
    """A JPEG or JPEG-LS stream, split at the start of its first scan's data."""

    segments: list[bytes]
    """Each with its marker, and without the stray bytes between them. The last starts the scan."""
    data: bytes

    @classmethod
    def from_bytes(cls, stream: bytes) -> Self:
        """Return the parsed `stream`. Raises ValueError if it has no complete header."""
        segments, position = [], len(START_OF_IMAGE)
        while match := _SEGMENT_START.search(stream, position):
            position = match.end() + max(int.from_bytes(stream[match.end() : match.end() + 2]), 2)
            segments.append(stream[match.start() : position])
            if segments[-1][1] == _START_OF_SCAN:
                return cls(segments, stream[position:])
        raise ValueError("its JPEG header is incomplete")

    @property
    def is_jpeg_ls(self) -> bool:
        return self._frame_header[1] == _JPEG_LS_FRAME

    @property
    def is_lossless(self) -> bool:
        return self._frame_header[1] == _LOSSLESS_FRAME

    def decode(self, *, labelled_rgb: bool = False) -> Pixels:
        """Return pixels of shape (height, width, 3). `labelled_rgb` is what a DICOM header says.

        They are RGB, except that a lossless stream gives its samples as stored, of shape
        (height, width, n_components).
        """
        frame_header = self._frame_header
        check_image_size(int.from_bytes(frame_header[7:9]), int.from_bytes(frame_header[5:7]))
        is_sequential = frame_header[1] in _SEQUENTIAL_FRAMES
        *tables, scan_header = (each for each in self.segments if each[1] not in _METADATA_MARKERS)
        if is_sequential:  # some encoders write zeros for these constants
            scan_header = scan_header[:-3] + b"\x00\x3f\x00"
        header = b"".join(
            [START_OF_IMAGE, self._get_colour_segment(labelled_rgb), *tables, scan_header]
        )
        if frame_header[1] == _PROGRESSIVE_FRAME:
            _check_last_scans(scan_header + self.data, component_count=frame_header[9])
        needs_end = self.data.rfind(_END_OF_IMAGE) < 0
        colour_space = "GRAY" if self.is_lossless and frame_header[9] == 1 else "RGB"
        return _decode_strictly(header, self.data + needs_end * _END_OF_IMAGE, colour_space)

    @property
    def _frame_header(self) -> bytes:
        for segment in self.segments:
            if segment[1] in _FRAME_MARKERS:
                return segment
        raise ValueError("its JPEG header has no frame header")

    def _get_colour_segment(self, labelled_rgb: bool) -> bytes:
        """Return the one segment, or none, from which libjpeg takes the colour space."""
        if self.is_lossless:  # it has no colour transform, whatever a JFIF segment implies
            return _ADOBE_RGB_SEGMENT
        if any(each[1] == 0xE0 and each[4:9] == b"JFIF\x00" for each in self.segments):
            return _JFIF_SEGMENT
        for segment in self.segments:
            if (
                segment[1] == 0xEE
                and segment[4:9] == b"Adobe"
                and len(segment) >= len(_ADOBE_RGB_SEGMENT)
            ):
                return segment
        # Senders also label YCbCr streams as RGB, but those are marked or subsampled.
        is_subsampled = len(set(self._frame_header[11::3])) > 1
        return _ADOBE_RGB_SEGMENT if labelled_rgb and not is_subsampled else b""


def _check_last_scans(scans: bytes, component_count: int) -> None:
    """Raise ValueError for a progressive stream that ends between scans. libjpeg accepts that."""
    if len(set(_LAST_SCAN.findall(scans))) < component_count:
        raise ValueError("its progressive JPEG lacks its last scans")


def _decode_strictly(header: bytes, data: bytes, colour_space: str) -> Pixels:
    pixels: Pixels
    try:
        pixels = simplejpeg.decode_jpeg(header + data, colour_space, strict=True)
    except ValueError as error:
        if not (warning := _SURPLUS_WARNING.search(str(error))):
            raise
        if warning[2] != "d9" and (unpadded := _RESTART_PADDING.sub(b"", data)) != data:
            return _decode_strictly(header, unpadded, colour_space)
        if warning[2] != "d9" or not _is_harmless_surplus(data, int(warning[1])):
            raise
        pixels = simplejpeg.decode_jpeg(header + data, colour_space, strict=False)
    return pixels


def _is_harmless_surplus(data: bytes, surplus_count: int) -> bool:
    """Return whether the bytes that the decoder left before the end marker are just its padding.

    If it decoded much of the padding, that stands in place of missing data.
    """
    scan = data[: data.index(_END_OF_IMAGE)].rstrip(b"\xff")
    padding_count = len(scan) - len(scan.rstrip(scan[-1:]))
    return abs(padding_count - surplus_count) <= _MAX_SURPLUS_BYTES
