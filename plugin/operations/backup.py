"""Backup and restore. A backup is a data directory with SQLite, whatever its source database."""

import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from sqlalchemy import delete, func, insert, select
from sqlalchemy.orm import Session

from monai_bundle.core.errors import BundleError
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.inference.manifest import compute_file_digest
from plugin.core.errors import ApplicationError
from plugin.core.events import EventType, Principal
from plugin.core.settings import Settings
from plugin.database import audit_chain
from plugin.database.sqlite_file import DEFAULT_FILE_NAME, get_sqlite_path
from plugin.database.tables import (
    AuditEvent,
    Base,
    ChainHead,
    Heartbeat,
    Image,
    ResultObject,
    UserSession,
)
from plugin.registry import (
    BUNDLE_ENTRIES,
    copy_bundle,
    get_active_hash,
    list_models,
)
from plugin.storage.installation import Installation
from plugin.storage.spool import fsync_path

_COMPLETION_MARKER = "backup-is-whole"
_EXCLUDED_TABLES = {table.__tablename__ for table in (Heartbeat, UserSession)}


@dataclass(frozen=True)
class CopyResult:
    """The numbers of audit events and spool files that were copied, and the failures."""

    event_count: int
    file_count: int
    errors: list[str]
    """Messages for spool files, or an active model, that could not be copied."""
    warnings: list[str]
    """Messages for inactive models, or model card files, that could not be copied."""


def create_backup(
    installation: Installation,
    directory: Path,
    principal: Principal,
    progress: ProgressCallback = ignore_progress,
) -> CopyResult:
    """Copy a consistent snapshot into the empty `directory`. The service can keep running."""
    _require_no_overlap(installation.settings, directory)
    if directory.exists() and any(directory.iterdir()):
        raise ApplicationError(f"{directory} is not empty. Choose a new directory.")
    with installation.database.begin_write() as session:
        audit_chain.record_event(
            session, EventType.BACKUP_STARTED, principal=principal, folder=str(directory.absolute())
        )
    backup = Installation.create_backup(directory)
    with closing(backup.database):
        result = _copy_installation(installation, backup, progress)
    (directory / _COMPLETION_MARKER).touch(0o600)
    fsync_path(directory)
    return result


def restore_backup(
    directory: Path,
    settings: Settings,
    principal: Principal,
    progress: ProgressCallback = ignore_progress,
) -> CopyResult:
    """Fill the empty installation of `settings` from `directory`, which is not modified."""
    if not all((directory / name).exists() for name in (_COMPLETION_MARKER, DEFAULT_FILE_NAME)):
        raise ApplicationError(f"{directory} is not a finished backup from `antrum backup`.")
    _require_no_overlap(settings, directory)
    target = Installation.open(settings)
    with closing(target.database):
        with target.database.begin_read() as session:
            _require_empty_database(session)
        with target.lock_exclusively(
            "restore", "Another restore is in progress."
        ) as temporary_directory:
            _copy_database_file(directory, temporary_directory)
            backup = Installation.open_backup(directory, database_directory=temporary_directory)
            with closing(backup.database):
                _verify_audit_chain(backup)
                result = _copy_installation(backup, target, progress)
        with target.database.begin_write() as session:
            audit_chain.record_event(
                session,
                EventType.BACKUP_RESTORED,
                principal=principal,
                folder=str(directory.absolute()),
            )
    return result


def _require_no_overlap(settings: Settings, backup_directory: Path) -> None:
    """Raise if a storage path of `settings` is, contains or is inside one of the backup."""
    backup_paths = _list_storage_paths(Settings(data_dir=backup_directory))
    for path, backup_path in product(_list_storage_paths(settings), backup_paths):
        if _is_within(path, backup_path) or _is_within(backup_path, path):
            raise ApplicationError(
                f"The installation's {path} overlaps the backup {backup_directory}. data_dir, its "
                "spool and a SQLite database_url must not be, contain or be inside the backup."
            )


def _list_storage_paths(settings: Settings) -> list[Path]:
    """Return data_dir, the SQLite file, and the symlinks that relocate directories of data_dir."""
    patterns = ("spool", "spool/*", "spool/*/*", "models", "models/*")
    children = (path for pattern in patterns for path in settings.data_dir.glob(pattern))
    paths = [settings.data_dir, *filter(Path.is_symlink, children)]
    return [*paths, database_path] if (database_path := get_sqlite_path(settings)) else paths


def _is_within(path: Path, ancestor: Path) -> bool:
    """Return whether `path` is `ancestor` or is below it, through links and bind mounts too."""
    path, ancestor = path.resolve(), ancestor.resolve()
    if not ancestor.exists():
        return path.is_relative_to(ancestor)
    return any(part.exists() and part.samefile(ancestor) for part in (path, *path.parents))


def _require_empty_database(session: Session) -> None:
    if session.scalar(select(AuditEvent.id).limit(1)):
        raise ApplicationError("This installation is in use. Restore into an empty one.")


def _copy_database_file(source_directory: Path, target_directory: Path) -> None:
    """Copy the SQLite file and its WAL, because opening a database migrates it."""
    for name in (DEFAULT_FILE_NAME, f"{DEFAULT_FILE_NAME}-wal"):
        if (source_directory / name).exists():
            shutil.copyfile(source_directory / name, target_directory / name)


def _verify_audit_chain(backup: Installation) -> None:
    with backup.database.begin_read() as session:
        if error := audit_chain.verify_chain(session).error:
            raise ApplicationError(f"The backup's audit chain is broken: {error}.")
        if not session.get_one(ChainHead, 1).length:  # every backup has its backup_started event
            raise ApplicationError(f"The backup's {DEFAULT_FILE_NAME} is empty.")


def _copy_installation(
    source: Installation, target: Installation, progress: ProgressCallback
) -> CopyResult:
    """Copy models, spool files and rows.

    A source file that cannot be read or verified is reported in the result. A write error raises,
    and leaves the target database empty, because the rows are committed last.
    """
    with (
        source.database.begin_read() as source_session,
        target.database.begin_write(idle_timeout_seconds=0) as target_session,
    ):
        _require_empty_database(target_session)
        errors, warnings = _copy_models(source, target, source_session)
        files = list(_iter_spool_files(source_session))
        failed_names = [
            name
            for name, sha256 in progress(files, "Copying")
            if not target.spool.copy_verified(source.spool.get_path(name), name, sha256)
        ]
        _copy_rows(source_session, target_session)
        event_count = source_session.get_one(ChainHead, 1).length
    with (
        source.database.begin_read() as source_session
    ):  # retention may have removed files meanwhile
        damaged_names = (
            sorted(set(failed_names) & {name for name, _ in _iter_spool_files(source_session)})
            if failed_names
            else []
        )
    if damaged_names:
        errors.append(
            f"{len(damaged_names)} spool files are missing or damaged, such as {damaged_names[0]}."
        )
    return CopyResult(event_count, len(files) - len(failed_names), errors, warnings)


def _iter_spool_files(session: Session) -> Iterator[tuple[str, str]]:
    """Yield the name and the SHA-256 of every spool file to copy."""
    for table, is_kept in (
        (Image, Image.file.is_not(None)),
        (ResultObject, ~ResultObject.file_removed),
    ):
        query = select(table.file, table.sha256).where(is_kept)
        yield from ((str(file), sha256) for file, sha256 in session.execute(query))


def _copy_models(
    source: Installation, target: Installation, session: Session
) -> tuple[list[str], list[str]]:
    """Copy every intact model, and return the error messages and the warning messages."""
    errors, warnings = [], []
    for model in list_models(session):
        source_root, target_root = (
            installation.models_directory / model.hash for installation in (source, target)
        )
        unreadable = [
            path for name in BUNDLE_ENTRIES for path in _find_unreadable(source_root / name)
        ]
        try:
            copy_bundle(source_root, target_root, exclude=unreadable)
        except BundleError:
            message = f"model {model.id} ({source_root}) is missing or damaged, and was not copied."
            if model.hash == get_active_hash(session):
                errors.append(f"The active {message}")
            else:
                warnings.append(f"The inactive {message}")
        else:
            warnings += [f"{path} is unreadable, and was not copied." for path in unreadable]
    return errors, warnings


def _find_unreadable(path: Path) -> Iterator[Path]:
    """Yield the existing files and directories at or below `path` that cannot be read."""
    try:
        if path.is_dir():
            for child in path.iterdir():
                yield from _find_unreadable(child)
        else:
            compute_file_digest(path)
    except OSError as error:
        if not isinstance(error, FileNotFoundError) or path.is_symlink():
            yield path


def _copy_rows(source_session: Session, target_session: Session) -> None:
    target_session.execute(delete(ChainHead))
    for table in Base.metadata.sorted_tables:
        if table.name in _EXCLUDED_TABLES:
            continue
        rows = source_session.execute(
            select(table).order_by("id").execution_options(yield_per=2000)
        )
        for batch in rows.mappings().partitions():
            target_session.execute(insert(table), [dict(row) for row in batch])
        if target_session.get_bind().dialect.name == "postgresql":
            sequence = func.pg_get_serial_sequence(table.name, "id")
            target_session.execute(select(func.setval(sequence, func.max(table.c.id))))
