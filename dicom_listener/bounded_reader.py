"""Parsing a received DICOM file within limits on its bytes, elements, fragments and inflation.

Without limits, millions of small elements take pydicom minutes to parse, and 50 times their size in
memory. The limits are applied to pydicom's own reads, so they hold for whatever it would parse.
"""

import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from io import SEEK_CUR
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, BinaryIO, NoReturn, cast

from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.filereader import data_element_generator, read_dataset, read_partial

from dicom_listener.errors import InvalidObjectError

MAX_HEADER_BYTES = 8 * 2**20
MAX_ELEMENT_COUNT = 100_000
MAX_FRAGMENT_COUNT = 1_000_000
MAX_INFLATED_BYTES = 128 * 2**20
DEFER_SIZE_BYTES = 2**16

_MAX_DOCUMENT_BYTES = 2 * 2**20
_MAX_IN_MEMORY_BYTES = 2**24
_CHUNK_BYTES = 2**20
_ELEMENT_HEADER_BYTES = 8
_UNDEFINED_LENGTH = 0xFFFFFFFF
_PIXEL_DATA_TAGS = {0x7FE00008, 0x7FE00009, 0x7FE00010}


class _DeflatedDatasetError(Exception):
    """pydicom has asked for the rest of the file, which it would inflate without a limit."""


class _BoundedReader:
    """A binary file that raises InvalidObjectError from the first read that exceeds a limit."""

    def __init__(self, file: IO[bytes], max_bytes: int) -> None:
        self._file = file
        self._max_bytes = max_bytes
        self._byte_count = self._element_count = self._fragment_read_count = 0
        self._is_in_fragments = False
        self.seek = file.seek
        self.limit_error: InvalidObjectError | None = None
        """Kept because pydicom replaces an exception that is raised inside a sequence."""

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            raise _DeflatedDatasetError
        # pydicom reads the tag and length of an element, item or delimiter in one call.
        self._element_count += size == _ELEMENT_HEADER_BYTES
        if self._is_in_fragments:
            self._fragment_read_count += 1
        else:
            self._byte_count += size
        if self._byte_count > self._max_bytes:
            self._raise_limit_error(f"the header is over the limit of {self._max_bytes:,} bytes")
        if self._element_count > MAX_ELEMENT_COUNT:
            self._raise_limit_error(
                f"the header is over the limit of {MAX_ELEMENT_COUNT:,} elements"
            )
        # Each fragment takes two reads: one for its tag, one for its length.
        if self._fragment_read_count > 2 * MAX_FRAGMENT_COUNT:
            self._raise_limit_error(
                f"the pixel data is over the limit of {MAX_FRAGMENT_COUNT:,} fragments"
            )
        return self._file.read(size)

    def tell(self) -> int:
        """Return the offset in bytes without a system call: pydicom calls this for each element."""
        return self._file.seek(0, SEEK_CUR)

    def track_element(self, tag: int, vr: str | None, length: int) -> bool:
        """Record whether the next value is encapsulated. As a `stop_when`, stop at zero padding."""
        self._is_in_fragments = (
            tag in _PIXEL_DATA_TAGS and length == _UNDEFINED_LENGTH and vr not in ("SQ", "UN")
        )
        return tag == 0

    def _raise_limit_error(self, message: str) -> NoReturn:
        self.limit_error = InvalidObjectError(message)
        raise self.limit_error


def read_image_header(path: Path, max_inflated_bytes: int = MAX_INFLATED_BYTES) -> Dataset:
    """Return the elements before the pixel data. Values over DEFER_SIZE_BYTES are not loaded.

    Raises InvalidObjectError if the file, with what follows its pixel data, exceeds a limit.
    """
    return _read_file(path, MAX_HEADER_BYTES, max_inflated_bytes, DEFER_SIZE_BYTES)


def read_document(path: Path, max_inflated_bytes: int = MAX_INFLATED_BYTES) -> Dataset:
    """Return a document with all its values loaded, or raise InvalidObjectError over 2 MiB.

    The limit is lower because pydicom parses a loaded sequence on access, without counting.
    """
    return _read_file(path, _MAX_DOCUMENT_BYTES, max_inflated_bytes, None)


def _read_file(
    path: Path, max_bytes: int, max_inflated_bytes: int, defer_size: int | None
) -> Dataset:
    options: dict[str, Any] = {"stop_when": _is_pixel_data, "defer_size": defer_size}
    with path.open("rb") as file:
        with suppress(_DeflatedDatasetError):
            return _parse_dataset(file, max_bytes, lambda reader: read_partial(reader, **options))
        with SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES) as inflated:
            _inflate_stream(file, inflated, min(max_inflated_bytes, MAX_INFLATED_BYTES))
            inflated.seek(0)
            return _parse_dataset(
                inflated, max_bytes, lambda reader: read_dataset(reader, False, True, **options)
            )


def _is_pixel_data(tag: int, vr: str | None, length: int) -> bool:
    return tag in _PIXEL_DATA_TAGS


def _parse_dataset(
    file: IO[bytes], max_bytes: int, parse_header: Callable[[BinaryIO], Dataset]
) -> Dataset:
    reader = _BoundedReader(file, max_bytes)
    try:
        dataset = parse_header(cast(BinaryIO, reader))
        _scan_remaining_elements(reader, dataset)
    finally:
        if reader.limit_error:
            raise reader.limit_error
    return dataset


def _scan_remaining_elements(reader: _BoundedReader, header: Dataset) -> None:
    """Parse and discard the pixel data and what follows it, to count them against the limits."""
    # An element has the encoding that pydicom detected, which may not be the declared one.
    element = header.get_item("SOPClassUID", keep_deferred=True)
    if not isinstance(element, RawDataElement):
        raise InvalidObjectError("the object has no SOPClassUID")
    elements = data_element_generator(
        cast(BinaryIO, reader),
        element.is_implicit_VR,
        element.is_little_endian,
        reader.track_element,
        DEFER_SIZE_BYTES,
    )
    with suppress(EOFError):  # truncated pixel data is stored, and reported as unreadable
        deque(elements, maxlen=0)


def _inflate_stream(source: IO[bytes], target: IO[bytes], max_bytes: int) -> None:
    """Write the inflated rest of `source` (PS3.5 A.5) to `target`."""
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    while not decompressor.eof:
        compressed = decompressor.unconsumed_tail or source.read(_CHUNK_BYTES)
        chunk = decompressor.decompress(compressed, _CHUNK_BYTES)
        if not compressed and not chunk:
            raise InvalidObjectError("the deflated data set is truncated")
        if target.tell() + len(chunk) > max_bytes:
            raise InvalidObjectError(f"inflated, it is over the limit of {max_bytes:,} bytes")
        target.write(chunk)
