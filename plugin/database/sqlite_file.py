"""The path and the permissions of an installation's SQLite file."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from plugin.core.settings import Settings

DEFAULT_FILE_NAME = "antrum.db"


def get_sqlite_path(settings: Settings) -> Path | None:
    """Return the database file, or None for PostgreSQL, `:memory:` or a malformed URL."""
    if not settings.database_url:
        return settings.data_dir / DEFAULT_FILE_NAME
    try:
        url = make_url(settings.database_url.get_secret_value())
    except ArgumentError:  # Database.open reports it
        return None
    name = url.database or ""
    if "uri" in url.query and name.startswith("file:"):
        name = "" if url.query.get("mode") == "memory" else unquote(urlsplit(name).path)
    return (
        Path(name) if url.get_backend_name() == "sqlite" and name not in ("", ":memory:") else None
    )


def restrict_permissions(database_path: Path) -> None:
    """Remove group and other access from the database and its WAL files, if this user owns them.

    SQLite creates new WAL files with the mode of the database file.
    """
    for suffix in ("", "-wal", "-shm"):
        path = Path(f"{database_path.resolve()}{suffix}")
        with suppress(FileNotFoundError):
            status = path.stat()
            if path.is_file() and status.st_uid == os.geteuid() and status.st_mode & 0o077:
                path.chmod(status.st_mode & 0o700)
