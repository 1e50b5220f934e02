"""Decoding the frames of a DICOM file to 8-bit RGB, one at a time."""

import io
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pydicom  # not names from pydicom.pixels: a bundle must import beside MONAI Label's pydicom 2
from pydicom import Dataset, uid

from monai_bundle.core.errors import UnreadableImageError, is_resource_error
from monai_bundle.frames import encapsulation
from monai_bundle.frames.compression import decode_frame, decode_rle_frame
from monai_bundle.frames.dicom_file import UNDEFINED_LENGTH, DicomFile, open_dicom_file
from monai_bundle.frames.pixels import MAX_FRAMES, Pixels, check_image_size
from monai_bundle.frames.source import (
    DEFAULT_FRAME_RATE,
    MIN_FRAME_FRACTION,
    DecodedFrame,
    FrameSource,
)
from monai_bundle.frames.video import VideoSource

_DEVICE_KEYWORDS = ("Manufacturer", "ManufacturerModelName", "DeviceSerialNumber")
_KEYWORDS = (
    *_DEVICE_KEYWORDS,
    "SOPClassUID",
    "CineRate",
    "FrameTime",
    "NumberOfFrames",
    "Rows",
    "Columns",
    "SamplesPerPixel",
    "PhotometricInterpretation",
    "PlanarConfiguration",
    "BitsAllocated",
    "BitsStored",
    "PixelRepresentation",
    *(
        pattern.format(colour)
        for colour in ("Red", "Green", "Blue")
        for pattern in (
            "{}PaletteColorLookupTableDescriptor",
            "{}PaletteColorLookupTableData",
            "Segmented{}PaletteColorLookupTableData",
        )
    ),
)


@contextmanager
def open_dicom_source(path: Path) -> Iterator[FrameSource]:
    """Yield the frames of a DICOM file. Raises UnreadableImageError."""
    if not hasattr(pydicom, "pixels"):
        raise UnreadableImageError(f"DICOM needs pydicom 3, not {pydicom.__version__}")
    with open_dicom_file(path, _KEYWORDS) as file:
        header = file.header
        if file.pixel_length is None:
            raise UnreadableImageError("it has no pixel data, or is cut short")
        declared_count = max(int(_read_number(header, "NumberOfFrames")), 1)
        _check_frame_count(declared_count)
        check_image_size(header.Columns, header.Rows)
        source = _create_source(file, declared_count)
        _check_frame_count(source.frame_count)
        if not source.is_complete and source.frame_count < MIN_FRAME_FRACTION * declared_count:
            raise UnreadableImageError(
                f"it ends after {source.frame_count:,} of its {declared_count:,} frames"
            )
        source.device = " ".join(str(each) for key in _DEVICE_KEYWORDS if (each := header.get(key)))
        yield source


def _create_source(file: DicomFile, declared_count: int) -> FrameSource:
    if file.pixel_length != UNDEFINED_LENGTH:
        return _NativeSource(file, declared_count)
    items = encapsulation.list_items(file.stream, file.pixel_offset)
    if file.syntax in uid.MPEGTransferSyntaxes:
        return VideoSource(encapsulation.FragmentReader(file.stream, items[1:]))
    return _EncapsulatedSource(file, items, declared_count)


class _StillSource(FrameSource):
    """Frames that are encoded independently of each other."""

    def __init__(self, file: DicomFile) -> None:
        self._file, self._header = file, file.header
        self._colour_space = str(file.header.PhotometricInterpretation).upper()
        self.frame_rate = _read_frame_rate(file.header)
        if file.syntax == uid.ExplicitVRBigEndian:  # pydicom reads plain palettes as little endian
            for element in file.header:
                if element.VR == "OW" and not element.keyword.startswith("Segmented"):
                    element.value = np.frombuffer(element.value, ">u2").astype("<u2").tobytes()

    def decode_frames(self, indices: Sequence[int]) -> Iterator[DecodedFrame]:
        for index in indices:
            try:
                pixels = self._convert_to_rgb(*self._decode_samples(index))
            except Exception as error:  # decoders raise many exception types on damaged input
                if len(indices) == 1 or is_resource_error(error):
                    raise
            else:
                yield DecodedFrame(index, pixels)

    @abstractmethod
    def _decode_samples(self, index: int) -> tuple[np.ndarray, str]:
        """Return a frame's samples and their colour space."""

    def _convert_to_rgb(self, samples: np.ndarray, colour_space: str) -> Pixels:
        header = self._header
        if samples.shape[:2] != (header.Rows, header.Columns):
            raise UnreadableImageError(
                f"its header says {header.Columns}x{header.Rows} pixels, "
                f"but its picture has {samples.shape[1]}x{samples.shape[0]}"
            )
        samples = np.atleast_3d(samples)
        bits = min(header.BitsStored, 8 * samples.itemsize)
        if colour_space == "PALETTE COLOR":
            samples = pydicom.pixels.apply_color_lut(samples[..., 0], header)
            bits = 8 * samples.itemsize
        pixels = (samples >> (bits - 8) if bits > 8 else samples).astype(np.uint8, copy=False)
        if pixels.shape[2] == 1:
            return pixels.repeat(3, axis=2)
        if colour_space.startswith("YBR_FULL"):
            return pydicom.pixels.convert_color_space(pixels, "YBR_FULL", "RGB")
        if colour_space.startswith("YBR_PARTIAL") or pixels.shape[2] != 3:
            raise UnreadableImageError(f"its colour space {colour_space} is not supported")
        return np.ascontiguousarray(pixels)


class _EncapsulatedSource(_StillSource):
    def __init__(
        self, file: DicomFile, items: list[encapsulation.Fragment], declared_count: int
    ) -> None:
        super().__init__(file)
        self._is_rle = file.syntax == uid.RLELossless  # it has one fragment for each frame
        expected_count = len(items) - 1 if self._is_rle else declared_count
        self._frames = encapsulation.group_fragments(file.stream, items, expected_count)
        self.frame_count = len(self._frames)

    def _decode_samples(self, index: int) -> tuple[np.ndarray, str]:
        header = self._header
        stream = encapsulation.read_fragments(self._file.stream, self._frames[index])
        shape = (header.Rows, header.Columns, *([] if header.SamplesPerPixel == 1 else [3]))
        bits = header.BitsAllocated if self._is_rle else header.BitsStored
        kind = "i" if header.get("PixelRepresentation") else "u"
        dtype = np.dtype(f"{kind}{1 if bits <= 8 else 2 if bits <= 16 else 4}")
        if self._is_rle:
            return decode_rle_frame(stream, shape, dtype), self._colour_space
        return decode_frame(stream, shape, dtype, self._colour_space)


class _NativeSource(_StillSource):
    """Rejects pixel data whose length suggests another size, which would decode sheared."""

    def __init__(self, file: DicomFile, declared_count: int) -> None:
        super().__init__(file)
        header, declared_bytes = file.header, file.pixel_length or 0
        byte_count = min(declared_bytes, file.stream.seek(0, io.SEEK_END) - file.pixel_offset)
        frame_bytes = (
            header.Rows * header.Columns * header.SamplesPerPixel * header.BitsAllocated // 8
        )
        if self._colour_space == "YBR_FULL_422":
            frame_bytes = frame_bytes * 2 // 3
        whole_count, remainder = divmod(declared_bytes, frame_bytes)
        if (
            declared_count > 1
            and remainder <= 1
            and MIN_FRAME_FRACTION * whole_count <= declared_count
        ):
            self.frame_count = byte_count // frame_bytes
            return
        self.frame_count, expected_bytes = declared_count, declared_count * frame_bytes
        if not self._is_padding(expected_bytes, byte_count - expected_bytes, frame_bytes):
            raise UnreadableImageError(
                f"its size and Number of Frames call for {expected_bytes:,} bytes of pixels, "
                f"but it holds {byte_count:,}"
            )

    def _is_padding(self, offset: int, byte_count: int, frame_bytes: int) -> bool:
        """Return whether the bytes from `offset` are the excess padding of PS3.5 8.1.1."""
        rows, columns = self._header.Rows, self._header.Columns
        if 0 <= byte_count < frame_bytes // max(rows, columns):  # less than a row or a column
            return True
        # The end of a wider image may be its black border.
        pixel_count = (offset + byte_count) / self.frame_count / (frame_bytes / rows / columns)
        widths = range(columns + 1, int(pixel_count / rows) + 1)
        if not 0 < byte_count < frame_bytes or any(pixel_count % width == 0 for width in widths):
            return False
        self._file.stream.seek(self._file.pixel_offset + offset)
        return not self._file.stream.read(byte_count).strip(b"\x00\xff")

    def _decode_samples(self, index: int) -> tuple[np.ndarray, str]:
        file, header = self._file, self._header
        # Subsampled pixels are never planar (PS3.3 C.7.6.3.1.2).
        is_planar = self._colour_space != "YBR_FULL_422" and header.get("PlanarConfiguration")
        options: dict[str, Any] = {
            "rows": header.Rows,
            "columns": header.Columns,
            "number_of_frames": self.frame_count,
            "samples_per_pixel": header.SamplesPerPixel,
            "photometric_interpretation": self._colour_space,
            "planar_configuration": int(bool(is_planar)),
            "bits_allocated": header.BitsAllocated,
            "bits_stored": header.BitsStored,
            "pixel_representation": header.get("PixelRepresentation") or 0,
            "pixel_keyword": "PixelData",
            "pixel_vr": file.pixel_vr,
        }
        is_big_endian = file.syntax == uid.ExplicitVRBigEndian
        syntax = file.syntax if is_big_endian else uid.ExplicitVRLittleEndian
        file.stream.seek(file.pixel_offset)
        decoder = pydicom.pixels.get_decoder(syntax)
        samples, _ = decoder.as_array(file.stream, index=index, raw=True, **options)
        return samples, self._colour_space


def _check_frame_count(frame_count: int) -> None:
    if frame_count > MAX_FRAMES:
        raise UnreadableImageError(
            f"it has {frame_count:,} frames, over the limit of {MAX_FRAMES:,}"
        )


def _read_number(header: Dataset, keyword: str) -> float:
    """Return the element's value, or 0 if it is absent, empty or malformed."""
    try:
        return float(header.get(keyword) or 0)
    except TypeError, ValueError:
        return 0


def _read_frame_rate(header: Dataset) -> float | None:
    if (frame_milliseconds := _read_number(header, "FrameTime")) > 0:
        return 1000 / frame_milliseconds
    if (rate := _read_number(header, "CineRate")) > 0:
        return rate
    is_series = header.get("SOPClassUID") == uid.MultiFrameTrueColorSecondaryCaptureImageStorage
    return None if is_series else DEFAULT_FRAME_RATE
