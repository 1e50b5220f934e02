"""Durable files with generated names, so that no received value becomes part of a path."""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

SPOOL_FORMAT = "v1"


@dataclass(frozen=True)
class SpoolEntry:
    """A written file's name in the spool, its SHA-256, and its size in bytes."""

    name: str
    sha256: str
    size: int


class Spool:
    """A directory of DICOM files that only their owner can access."""

    def __init__(self, directory: Path, *, create: bool = True) -> None:
        self._root = directory / SPOOL_FORMAT
        if create:
            _create_directory(directory)
            _create_directory(self._root)

    def write_file(
        self, chunks: Iterable[bytes | memoryview], *, min_free_bytes: int = 0, name: str = ""
    ) -> SpoolEntry:
        """Write `chunks` to a new file, sync it to disk, and return its entry.

        Raises OSError with ENOSPC if fewer than `min_free_bytes` bytes are free. `name` is random
        by default, and is given for a copy from another spool.
        """
        if self.get_free_bytes() < min_free_bytes:
            raise OSError(errno.ENOSPC, "the spool's disk is nearly full")
        token = secrets.token_hex(16)
        name = name or f"{token[:2]}/{token}.dcm"
        path = self.get_path(name)
        _create_directory(path.parent)
        digest = hashlib.sha256()
        try:
            with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
                for chunk in chunks:
                    file.write(chunk)
                    digest.update(chunk)
                file.flush()
                os.fsync(file.fileno())
                size = file.tell()
            fsync_path(path.parent)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return SpoolEntry(name, digest.hexdigest(), size)

    def copy_verified(self, source: Path, name: str, sha256: str) -> bool:
        """Ensure that the file `name` has the digest `sha256`, and return whether it now has.

        An existing file with that digest is kept. Any other is replaced atomically, and only by a
        verified copy of `source`. A read error counts as a mismatch; a write error raises.
        """
        digest = hashlib.sha256()
        for chunk in _read_until_error(self.get_path(name)):
            digest.update(chunk)
        if digest.hexdigest() == sha256:
            return True
        partial_name = f"{name}.partial"
        self.remove_file(partial_name)  # from an interrupted copy
        try:
            if self.write_file(_read_until_error(source), name=partial_name).sha256 != sha256:
                return False
            self.get_path(partial_name).replace(self.get_path(name))
        finally:
            self.remove_file(partial_name)
        fsync_path(self.get_path(name).parent)
        return True

    def get_path(self, name: str) -> Path:
        """Return the path of the file `name`, which need not exist."""
        return self._root / name

    def remove_file(self, name: str) -> None:
        """Remove the file `name`, if it exists."""
        self.get_path(name).unlink(missing_ok=True)

    def iter_names(self) -> Iterator[str]:
        """Return an iterator over the names of all files, in arbitrary order."""
        return (f"{path.parent.name}/{path.name}" for path in self._root.glob("*/*.dcm"))

    def get_free_bytes(self) -> int:
        """Return the free space on the spool's file system."""
        return shutil.disk_usage(self._root).free


def _read_until_error(path: Path) -> Iterator[bytes]:
    """Yield the chunks of `path`, stopping at an OSError. The caller must verify the digest."""
    with suppress(OSError), path.open("rb") as file:
        while chunk := file.read(2**20):
            yield chunk


def _create_directory(directory: Path) -> None:
    if not directory.is_dir():
        directory.mkdir(0o700, parents=True, exist_ok=True)
        fsync_path(directory.parent)


def fsync_path(path: Path) -> None:
    """Flush the file or directory `path` to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
