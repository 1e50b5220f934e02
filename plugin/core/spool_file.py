"""A spool file together with its recorded hash."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from plugin.core.errors import DamagedFileError


@dataclass(frozen=True)
class SpoolFile:
    """The path of a spool file, and the SHA-256 that its content must have."""

    path: Path
    sha256: str

    def verify(self) -> Path:
        """Return the path if the content has the recorded hash, or raise DamagedFileError."""
        try:
            with self.path.open("rb") as file:
                intact = hashlib.file_digest(file, "sha256").hexdigest() == self.sha256
        except FileNotFoundError:
            if not self.path.parents[1].is_dir():  # the spool is unmounted
                raise
            intact = False
        if not intact:
            raise DamagedFileError("its file in the spool is missing or damaged")
        return self.path
