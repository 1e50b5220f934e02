"""Locating the frames of encapsulated pixel data (PS3.5 A.4), in one pass over its item headers."""

import io
import struct
from bisect import bisect_right
from collections.abc import Buffer, Sequence
from itertools import accumulate, pairwise
from typing import BinaryIO, NamedTuple

from monai_bundle.core.errors import UnreadableImageError
from monai_bundle.frames.compression import SIGNATURES

MAX_FRAGMENTS = 1_000_000

_ITEM_HEADER = struct.Struct("<4sI")
_ITEM_TAG = b"\xfe\xff\x00\xe0"


class Fragment(NamedTuple):
    """The position of an item's value in the file."""

    offset: int
    length: int


class FragmentReader(io.RawIOBase):
    """The concatenation of `fragments` of `file`, as a seekable file."""

    def __init__(self, file: BinaryIO, fragments: Sequence[Fragment]) -> None:
        self._file, self._fragments = file, fragments
        self._starts = list(accumulate((each.length for each in fragments), initial=0))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._starts[-1])[whence], 0)
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        index = bisect_right(self._starts, self._position) - 1
        if index == len(self._fragments):
            return 0
        view = memoryview(buffer)
        self._file.seek(self._fragments[index].offset + self._position - self._starts[index])
        content = self._file.read(min(len(view), self._starts[index + 1] - self._position))
        view[: len(content)] = content
        self._position += len(content)
        return len(content)


def list_items(file: BinaryIO, offset: int) -> list[Fragment]:
    """Return the offset table and then the fragments, up to the delimiter or the end of `file`."""
    file_size, items = file.seek(0, io.SEEK_END), []
    while offset + _ITEM_HEADER.size <= file_size:
        file.seek(offset)
        tag, length = _ITEM_HEADER.unpack(file.read(_ITEM_HEADER.size))
        if tag != _ITEM_TAG:
            break
        offset += _ITEM_HEADER.size
        items.append(Fragment(offset, min(length, file_size - offset)))
        offset += length
        if len(items) > MAX_FRAGMENTS:
            raise UnreadableImageError(f"its fragments are over the limit of {MAX_FRAGMENTS:,}")
    if len(items) < 2:
        raise UnreadableImageError("it has no pixel data, or is cut short")
    return items


def read_fragments(file: BinaryIO, fragments: Sequence[Fragment]) -> bytes:
    """Return the concatenated values of `fragments`."""
    values = []
    for offset, length in fragments:
        file.seek(offset)
        values.append(file.read(length))
    return b"".join(values)


def group_fragments(
    file: BinaryIO, items: list[Fragment], declared_count: int
) -> list[list[Fragment]]:
    """Return each frame's fragments. `declared_count` is Number of Frames, which may be wrong."""
    table, *fragments = items
    if len(fragments) == declared_count:
        return [[fragment] for fragment in fragments]
    table_offsets = set()
    if table.length <= 4 * len(fragments) and table.length % 4 == 0:
        table_offsets = {
            each for (each,) in struct.iter_unpack("<I", read_fragments(file, [table]))
        }
    starts = [
        index
        for index, (offset, _) in enumerate(fragments)
        if offset - fragments[0].offset in table_offsets
    ]
    if not len(starts) == len(table_offsets) == declared_count > 1:
        starts = [
            index
            for index, (offset, _) in enumerate(fragments)
            if index == 0 or read_fragments(file, [Fragment(offset, 8)]).startswith(SIGNATURES)
        ]
    return [fragments[start:end] for start, end in pairwise([*starts, len(fragments)])]
