"""The exceptions of this package."""

import errno

_RESOURCE_ERRNOS = {errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE}


class AntrumError(Exception):
    """The root of the errors that Antrum's Python API raises. The message says what to fix."""


class ModelError(AntrumError):
    """The base class. The message tells the user what to correct."""


class UnreadableImageError(ModelError):
    """A file that does not decode to a complete and consistent image.

    The message is a clause for clinicians, and is stored in `FrameResult.reason`.
    """


class DataError(ModelError):
    """Input data that cannot be used as given."""


class BundleError(ModelError):
    """A bundle that is missing, damaged or of an unsupported format."""


class ResourceError(ModelError):
    """A temporary lack of memory, disk space or I/O. The image itself may be valid."""


def is_resource_error(error: Exception) -> bool:
    """Return whether `error` is a temporary lack of memory or I/O, and not a fault of the image."""
    # Not the subclasses of OSError: FFmpeg reports some damaged streams with EIO too.
    is_io_error = type(error) is OSError and error.errno in _RESOURCE_ERRNOS
    return is_io_error or isinstance(error, MemoryError | ResourceError)
