"""Reading a DICOM file up to its pixel data, in bounded memory.

The file may lack its preamble or its meta header, as many exports and archives' own files do.
"""

import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO, cast

from pydicom import Dataset, uid
from pydicom.filereader import data_element_offset_to_value, read_dataset
from pydicom.tag import BaseTag, Tag

from monai_bundle.core.errors import UnreadableImageError

MAX_ELEMENT_COUNT = 100_000
"""Before the pixel data. pydicom needs 50 times the size of small elements to parse them."""
MAX_INFLATED_BYTES = 128 * 2**20
"""Of a deflated file. It holds a frame of the largest size."""
UNDEFINED_LENGTH = 0xFFFFFFFF

_ELEMENT_HEADER_BYTES = 8
_CHUNK_BYTES = 4 * 2**10
_PREAMBLE_BYTES = 128
_PREFIX = b"DICM"
_PIXEL_DATA_TAG = Tag("PixelData")
# A low tag of group 0000, 0002 or 0008, and then a VR or a short implicit length.
_FIRST_ELEMENT = re.compile(
    rb"(\x00\x00\x00\x00\x04|[\x02\x08]\x00.\x00[^\x00])\x00\x00\x00|[\x02\x08]\x00.\x00[A-Z]{2}"
    rb"|\x00\x08\x00.[A-Z]{2}",
    re.DOTALL,
)


@dataclass(frozen=True)
class DicomFile:
    """An open DICOM file. Nothing after the start of its pixel data has been parsed."""

    header: Dataset
    syntax: uid.UID
    """Without a meta header, this only gives the byte order."""
    stream: BinaryIO
    pixel_offset: int
    pixel_length: int | None
    """None without pixel data, and UNDEFINED_LENGTH if that is encapsulated."""
    pixel_vr: str | None


def is_dicom_file(path: Path) -> bool:
    """Return whether the file starts like a DICOM file or data set."""
    with path.open("rb") as file:
        return _find_first_element(file) is not None


@contextmanager
def open_dicom_file(path: Path, keywords: Sequence[str]) -> Iterator[DicomFile]:
    """Yield the file with the elements `keywords`. Raises UnreadableImageError past a limit."""
    with path.open("rb") as file:
        if (start := _find_first_element(file)) is None:
            raise UnreadableImageError("it is not a DICOM file")
        file.seek(start)
        meta = _read_group(file, 0x0002, is_implicit=False)
        is_big_endian = _peek_bytes(file, 2) == b"\x00\x08"
        default_syntax = uid.ExplicitVRBigEndian if is_big_endian else uid.ExplicitVRLittleEndian
        syntax = uid.UID(meta.get("TransferSyntaxUID") or default_syntax)
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            yield _read_header(_inflate_file(file), syntax, keywords)
        else:
            _read_group(file, 0x0000, is_implicit=True)  # the command of a saved C-STORE
            yield _read_header(file, syntax, keywords)


@contextmanager
def _limit_elements(file: BinaryIO) -> Iterator[BinaryIO]:
    """Yield `file`, and raise UnreadableImageError if over MAX_ELEMENT_COUNT are read from it."""
    element_count = 0

    def read_bytes(size: int) -> bytes:
        nonlocal element_count
        # pydicom reads the tag and length of an element, item or delimiter in one call.
        element_count += size == _ELEMENT_HEADER_BYTES
        return file.read(size) if element_count <= MAX_ELEMENT_COUNT else b""

    try:
        yield cast(BinaryIO, SimpleNamespace(read=read_bytes, seek=file.seek, tell=file.tell))
    finally:
        if element_count > MAX_ELEMENT_COUNT:
            raise UnreadableImageError(
                f"its header is over the limit of {MAX_ELEMENT_COUNT:,} elements"
            )


def _find_first_element(file: BinaryIO) -> int | None:
    start = file.read(_PREAMBLE_BYTES + len(_PREFIX))
    if start[_PREAMBLE_BYTES:] == _PREFIX:
        return len(start)
    if start.startswith(_PREFIX):
        return len(_PREFIX)
    return 0 if _FIRST_ELEMENT.match(start) else None


def _peek_bytes(file: BinaryIO, count: int) -> bytes:
    content = file.read(count)
    file.seek(-len(content), io.SEEK_CUR)
    return content


def _read_group(file: BinaryIO, group: int, *, is_implicit: bool) -> Dataset:
    with _limit_elements(file) as reader:
        return read_dataset(reader, is_implicit, True, stop_when=lambda tag, *_: tag.group != group)


def _inflate_file(file: BinaryIO) -> BinaryIO:
    inflater, output = zlib.decompressobj(-zlib.MAX_WBITS), io.BytesIO()
    while not inflater.eof and (chunk := file.read(_CHUNK_BYTES)):
        output.write(inflater.decompress(chunk))
        if output.tell() > MAX_INFLATED_BYTES:
            raise UnreadableImageError(
                f"it inflates to over the limit of {MAX_INFLATED_BYTES:,} bytes"
            )
    output.seek(0)
    return output


def _read_header(stream: BinaryIO, syntax: uid.UID, keywords: Sequence[str]) -> DicomFile:
    pixel_vr, pixel_length = None, None

    def is_after_header(tag: BaseTag, vr: str | None, length: int) -> bool:
        nonlocal pixel_vr, pixel_length
        if tag == _PIXEL_DATA_TAG:
            pixel_vr, pixel_length = vr, length
        return bool(tag >= _PIXEL_DATA_TAG)

    with _limit_elements(stream) as reader:
        header = read_dataset(
            reader,
            is_implicit_VR=not re.fullmatch(rb"[A-Z]{2}", _peek_bytes(stream, 6)[4:]),
            is_little_endian=syntax != uid.ExplicitVRBigEndian,
            stop_when=is_after_header,
            specific_tags=[Tag(keyword) for keyword in keywords],
        )
    pixel_offset = stream.tell() + data_element_offset_to_value(pixel_vr is None, pixel_vr)
    return DicomFile(header, syntax, stream, pixel_offset, pixel_length, pixel_vr)
