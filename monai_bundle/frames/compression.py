"""Decoding one compressed DICOM frame. Senders mislabel codecs, so the stream decides."""

import struct
from itertools import pairwise

import imagecodecs
import numpy as np

from monai_bundle.core.errors import UnreadableImageError
from monai_bundle.frames.jpeg import START_OF_IMAGE, JpegStream

_JPEG_2000_SIGNATURES = (b"\xff\x4f\xff\x51", b"\x00\x00\x00\x0cjP  ")
_JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\x00\x00\x00\x0cJXL ")
SIGNATURES = (START_OF_IMAGE + b"\xff", *_JPEG_2000_SIGNATURES, *_JPEG_XL_SIGNATURES)
"""The possible first bytes of a frame."""

_MAX_RLE_PADDING = 2


def decode_frame(
    stream: bytes, shape: tuple[int, ...], dtype: np.dtype, colour_space: str
) -> tuple[np.ndarray, str]:
    """Return the samples and their colour space, given what the DICOM header says of them.

    A stream of another `shape` raises an error before it is decoded, except in JPEG.
    """
    is_ybr = colour_space.startswith("YBR_FULL")
    if stream.startswith(START_OF_IMAGE):
        jpeg = JpegStream.from_bytes(stream)
        if jpeg.is_jpeg_ls:
            samples = imagecodecs.jpegls_decode(stream, planar=False, out=np.empty(shape, dtype))
            return samples, colour_space
        samples = jpeg.decode(labelled_rgb=colour_space == "RGB")
        return samples, colour_space if jpeg.is_lossless else "RGB"
    if stream.startswith(_JPEG_2000_SIGNATURES):
        output = np.empty(shape, dtype)
        samples = imagecodecs.jpeg2k_decode(
            stream, planar=False, keepcolorspace=is_ybr, numthreads=1, out=output
        )
        # The decoder undoes the transform that the COD segment declares (ISO/IEC 15444-1 A.6.1).
        coding_style = stream.index(b"\xff\x52\x00", stream.index(_JPEG_2000_SIGNATURES[0]))
        return samples, "RGB" if stream[coding_style + 8] else colour_space
    if stream.startswith(_JPEG_XL_SIGNATURES):  # the decoder undoes every colour transform
        output = np.empty(shape, dtype)
        samples = imagecodecs.jpegxl_decode(stream, keeporientation=True, numthreads=1, out=output)
        return samples, "RGB" if is_ybr else colour_space
    raise UnreadableImageError("its pixel data is damaged, or in an unsupported compression")


def decode_rle_frame(stream: bytes, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return the samples of an RLE frame: one segment for each byte of a pixel (PS3.5 annex G)."""
    segment_count, *offsets = struct.unpack_from("<16I", stream)
    offsets = [*offsets[:segment_count], len(stream)]
    pixel_count, planes = shape[0] * shape[1], []
    for start, end in pairwise(offsets):
        plane = imagecodecs.packbits_decode(stream[start:end], out=pixel_count + _MAX_RLE_PADDING)
        if len(plane) < pixel_count:
            raise UnreadableImageError("its picture is smaller than its header says")
        planes.append(np.frombuffer(plane, np.uint8, pixel_count))
    return np.stack(planes, axis=-1).view(dtype.newbyteorder(">")).reshape(shape)
