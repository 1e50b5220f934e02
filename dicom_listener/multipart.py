"""Streaming decoding, and encoding, of multipart/related bodies of DICOM files."""

import secrets
from functools import partial
from tempfile import SpooledTemporaryFile

from python_multipart import MultipartParser
from python_multipart.exceptions import MultipartParseError
from python_multipart.multipart import parse_options_header

from dicom_listener.errors import DicomError, MediaTypeError, TooLargeError
from dicom_listener.store_handler import StoreFunction

_MAX_IN_MEMORY_BYTES = 2**24
_CHUNK_BYTES = 2**20


class MultipartReader:
    """Parses a body incrementally, and passes each complete part to `store_object`.

    Raises MediaTypeError unless `content_type` is multipart/related with DICOM parts.
    """

    def __init__(self, content_type: str, store_object: StoreFunction, max_part_bytes: int) -> None:
        media_type, parameters = parse_options_header(content_type)
        # The type may have parameters of its own, such as transfer-syntax.
        part_type = parameters.get(b"type", b"application/dicom").partition(b";")[0].strip()
        if (
            media_type.lower() != b"multipart/related"
            or part_type.lower() != b"application/dicom"
            or not parameters.get(b"boundary")
        ):
            raise MediaTypeError(
                'Content-Type must be multipart/related; type="application/dicom", with a boundary.'
            )
        self._store_object = store_object
        self._max_part_bytes = max_part_bytes
        self._buffer = SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115 (see finish_body)
        self._is_complete = False
        self._parser = MultipartParser(
            parameters[b"boundary"],
            {
                "on_part_data": self._append_data,
                "on_part_end": self._store_part,
                "on_end": self._mark_complete,
            },
        )

    def feed_chunk(self, chunk: bytes) -> None:
        """Parse the next bytes. Raises DicomError for a malformed body or an oversized part."""
        try:
            self._parser.write(chunk)
        except MultipartParseError as error:
            raise DicomError(f"The multipart body is malformed: {error}") from error

    def finish_body(self) -> None:
        """Release the buffer. Raises DicomError if the closing boundary has not been parsed."""
        self._buffer.close()
        if not self._is_complete:
            raise DicomError("The multipart body is truncated: it has no closing boundary.")

    def _append_data(self, data: bytes, start: int, end: int) -> None:
        self._buffer.write(data[start:end])
        if self._buffer.tell() > self._max_part_bytes:
            raise TooLargeError(f"An object is over the limit of {self._max_part_bytes:,} bytes.")

    def _store_part(self) -> None:
        self._buffer.seek(0)
        self._store_object(iter(partial(self._buffer.read, _CHUNK_BYTES), b""))
        self._buffer.seek(0)
        self._buffer.truncate()

    def _mark_complete(self) -> None:
        self._is_complete = True


def encode_multipart(file_content: bytes) -> tuple[str, bytes]:
    """Return the Content-Type and the body of a request with one DICOM file."""
    boundary = secrets.token_hex(16)
    part_header = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
    content_type = f'multipart/related; type="application/dicom"; boundary={boundary}'
    return content_type, part_header + file_content + f"\r\n--{boundary}--\r\n".encode()
