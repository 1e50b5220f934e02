"""The application's exceptions."""

from monai_bundle.core.errors import AntrumError


class ApplicationError(AntrumError):
    """A request, command or setting that the user can correct."""


class NotFoundError(ApplicationError):
    """A study, frame, task or other record does not exist."""


class PermissionDeniedError(ApplicationError):
    """The user's role, or blinding, does not permit the operation."""


class ConflictError(ApplicationError):
    """A record has changed since it was read, so the operation was not applied."""


class DamagedFileError(ApplicationError):
    """A spool file is missing, or its hash is not the recorded one."""
