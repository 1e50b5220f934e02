"""The package's exceptions, which all derive from DicomError."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `antrum --help` imports this module, and must not import pydicom
    from pydicom import Dataset


class DicomError(Exception):
    """Base class for errors in DICOM communication and in received objects."""


class InvalidObjectError(DicomError):
    """A received object is not valid DICOM, or cannot be stored under a study."""


class UnsupportedClassError(InvalidObjectError):
    """A received object has a SOP class that Antrum does not support."""


class MediaTypeError(DicomError):
    """An HTTP body is not multipart/related with DICOM parts."""


class TooLargeError(DicomError):
    """An HTTP body exceeds a size limit."""


class PeerError(DicomError):
    """A peer is unreachable, or rejects the association or request."""


class QueryRefusedError(PeerError):
    """A peer is reachable, but refuses or fails a query."""


class TruncatedQueryError(QueryRefusedError):
    """A peer returned only some of a query's matches. `matches` holds those."""

    def __init__(self, message: str, matches: Sequence[Dataset] = ()) -> None:
        super().__init__(message)
        self.matches = list(matches)


class InterruptedQueryError(TruncatedQueryError):
    """A query ended early, for a reason other than a limit that the peer signals."""


class AuthenticationError(PeerError):
    """An HTTP peer rejects the credentials of a query with status 401."""


class IncompatiblePynetdicomError(DicomError):
    """The installed pynetdicom lacks an internal attribute that Antrum uses."""


class ContextsRejectedError(PeerError):
    """A peer that accepts none of the proposed presentation contexts."""
