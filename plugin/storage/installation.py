"""The handle on an installation's settings, database and files."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from plugin.core.errors import ApplicationError
from plugin.core.settings import Settings
from plugin.core.spool_file import SpoolFile
from plugin.database.engine import Database
from plugin.database.tables import Image
from plugin.storage.spool import Spool


@dataclass(frozen=True)
class Installation:
    """The settings, database and spool of one deployment."""

    settings: Settings
    database: Database
    spool: Spool

    @property
    def models_directory(self) -> Path:
        return self.settings.data_dir / "models"

    def get_image_file(self, image: Image) -> SpoolFile | None:
        """Return the image's file with its recorded hash, or None if it has been removed."""
        return SpoolFile(self.spool.get_path(image.file), image.sha256) if image.file else None

    @classmethod
    def open(cls, settings: Settings, *, create: bool = True) -> Self:
        """Return the installation of `settings`. `create` permits creating its SQLite file.

        Raises ApplicationError if root opens a data_dir that another account owns.
        """
        spool_directory = settings.data_dir / "spool"
        if (
            os.geteuid() == 0
            and spool_directory.exists()
            and (owner_uid := spool_directory.stat().st_uid) != 0
        ):
            raise ApplicationError(
                f"{settings.data_dir} belongs to another account, which could not read files "
                f"written by root. Run this as that account: sudo -u '#{owner_uid}' antrum ..."
            )
        return cls._open(settings, create)

    @classmethod
    def create_backup(cls, directory: Path) -> Self:
        """Return a new installation in `directory`, to copy a backup into."""
        return cls._open(Settings(data_dir=directory), create=True)

    @classmethod
    def open_backup(cls, directory: Path, *, database_directory: Path) -> Self:
        """Open a backup without writing to it. `database_directory` has a copy of its database."""
        database = Database.open(Settings(data_dir=database_directory), create=False)
        return cls(Settings(data_dir=directory), database, Spool(directory / "spool", create=False))

    @classmethod
    def _open(cls, settings: Settings, create: bool) -> Self:
        database = Database.open(settings, create=create)
        try:
            settings.data_dir.mkdir(0o700, parents=True, exist_ok=True)
            return cls(settings, database, Spool(settings.data_dir / "spool"))
        except OSError as error:
            raise ApplicationError(f"Cannot write to data_dir: {error}") from error

    @contextmanager
    def lock_exclusively(self, lock_name: str, error_message: str) -> Iterator[Path]:
        """Hold the inter-process lock `lock_name`, and yield a private temporary directory.

        Raises ApplicationError with `error_message` if the lock is already held.
        """
        lock_path = self.settings.data_dir / f"{lock_name}.lock"
        lock_path.touch(0o600)
        with lock_path.open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise ApplicationError(error_message) from error
            with tempfile.TemporaryDirectory(dir=self.settings.data_dir) as temporary_directory:
                yield Path(temporary_directory)
