"""Opening the database, and its read and write transactions."""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Self

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from plugin.core.errors import ApplicationError
from plugin.core.settings import Settings
from plugin.database import audit_chain, status
from plugin.database.sqlite_file import get_sqlite_path, restrict_permissions

_MIGRATION_LOCK_KEY = 0x616E7472756D
_LOCK_TIMEOUT_SECONDS = 20
# An unresponsive server or service must not block the other writers indefinitely.
_POSTGRESQL_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": _LOCK_TIMEOUT_SECONDS * 1000,
}


class Database:
    """A connection pool for SQLite or PostgreSQL, with serialised write transactions."""

    def __init__(self, url: URL) -> None:
        self._is_sqlite = url.get_backend_name() == "sqlite"
        # Parameters hold patient data, and error messages reach the log.
        self.engine = create_engine(
            url,
            hide_parameters=True,
            pool_pre_ping=not self._is_sqlite,
            max_overflow=30,
            pool_use_lifo=True,  # SQLite drops a connection's cache whenever another has written
            connect_args={} if self._is_sqlite else _build_postgresql_arguments(url),
        )
        if self._is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)
            event.listen(self.engine, "begin", _begin_sqlite)
        else:
            event.listen(self.engine, "begin", _begin_postgresql)
        self._write_engine = self.engine.execution_options(writes=True)
        self._read_engine = (
            self.engine
            if self._is_sqlite
            else self.engine.execution_options(isolation_level="REPEATABLE READ")
        )
        # Threads queue fairly on this lock, whereas SQLite's busy handler sleeps and retries.
        self._write_lock = threading.Lock()

    @classmethod
    def open(cls, settings: Settings, *, create: bool = True) -> Self:
        """Return the database of `settings`, migrated to this release's schema.

        Raises ApplicationError if it cannot be opened, or if its SQLite file is missing and
        `create` is False.
        """
        try:
            database = cls(_prepare_url(settings, create))
            with database._write_engine.begin() as connection:
                if not database._is_sqlite:  # two services may start at once
                    connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK_KEY)))
                command.upgrade(build_migration_config(connection), "head")
        except CommandError as error:
            raise ApplicationError(
                f"The database is from a newer Antrum; upgrade this one. {error}"
            ) from error
        except ImportError as error:
            raise ApplicationError(
                'PostgreSQL needs an extra: pip install ".[postgresql]"'
            ) from error
        except ArgumentError as error:
            raise ApplicationError(f"database_url cannot be used: {error}") from error
        except (DBAPIError, OSError) as error:
            raise ApplicationError(
                f"Cannot open the database: {getattr(error, 'orig', error)}"
            ) from error
        return database

    @contextmanager
    def begin_read(self) -> Iterator[Session]:
        """Yield a session that reads a consistent snapshot."""
        with Session(self._read_engine) as session:
            yield session

    @contextmanager
    def begin_write(self, idle_timeout_seconds: int = 15) -> Iterator[Session]:
        """Yield a write transaction, which commits unless the block raises.

        Writers are serialised, across processes too, because there is a single hash chain.
        PostgreSQL aborts a transaction that is idle for `idle_timeout_seconds`; 0 disables that
        timeout.
        """
        if not self._write_lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
            raise TimeoutError(
                errno.ETIMEDOUT,
                f"Timed out after {_LOCK_TIMEOUT_SECONDS} s waiting for the database write lock",
            )
        try:
            with Session(self._write_engine, expire_on_commit=False) as session, session.begin():
                if not self._is_sqlite:
                    timeout_setting = (
                        "idle_in_transaction_session_timeout",
                        f"{idle_timeout_seconds}s",
                    )
                    session.execute(select(func.set_config(*timeout_setting, True)))
                transaction = audit_chain.AuditTransaction(session)
                yield session
                transaction.flush()
                status.apply_status_updates(session)
        finally:
            self._write_lock.release()
        for callback in transaction.commit_callbacks:
            callback()

    def truncate_journal(self) -> bool:
        """Empty SQLite's write-ahead log of old row versions. Return False if a reader uses it."""
        if not self._is_sqlite:
            return True
        with closing(self.engine.raw_connection()) as connection:
            cursor = connection.cursor()
            cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            return not cursor.fetchall()[0][0]

    def close(self) -> None:
        """Close the pooled connections."""
        self.engine.dispose()


def run_after_commit(session: Session, callback: Callable[[], None]) -> None:
    """Call `callback` if and when the write transaction of `session` has committed."""
    audit_chain.get_audit_transaction(session).commit_callbacks.append(callback)


def build_migration_config(connection: Connection) -> Config:
    """Return the Alembic configuration that migrates `connection`."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "plugin.database:migrations")
    return config


def _prepare_url(settings: Settings, create: bool) -> URL:
    """Return the database URL. A SQLite file is first checked, created and made private."""
    path = get_sqlite_path(settings)
    if settings.database_url:
        url = make_url(settings.database_url.get_secret_value())
        if url.get_backend_name() in ("postgresql", "postgres"):
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() != "sqlite":
            raise ApplicationError("database_url must start with postgresql:// or sqlite://.")
    else:
        url = URL.create("sqlite", database=str(path))
    if path is None:  # in memory
        return url
    for required_path in (path.resolve().parent, path):
        # Checked here, because SQLite's error omits the reason.
        if required_path.exists() and not os.access(required_path, os.W_OK):
            raise ApplicationError(
                f"This account may not write to {required_path}. Check its owner and mode."
            )
    if not path.exists():
        if not create:
            raise ApplicationError(f"There is no database at {path}.")
        settings.data_dir.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
    restrict_permissions(path)
    return url


def _build_postgresql_arguments(url: URL) -> dict[str, object]:
    """Return psycopg's connection arguments, without the defaults that `url` overrides."""
    defaults = {
        name: value for name, value in _POSTGRESQL_DEFAULTS.items() if name not in url.query
    }
    # Behind a transaction pooler, a prepared statement may be on another server connection.
    return {**defaults, "client_encoding": "utf8", "prepare_threshold": None}


def _begin_postgresql(connection: Connection) -> None:
    """Set the transaction's lock_timeout, unless the URL's options or the server have set one.

    PgBouncer refuses it as a start-up option, and would pass a session setting to other clients.
    """
    connection.exec_driver_sql(
        f"SELECT set_config('lock_timeout', '{_LOCK_TIMEOUT_SECONDS}s', true) "
        "WHERE current_setting('lock_timeout') = '0'"
    )


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # transactions are begun below, not by the driver
    busy_timeout = f"busy_timeout={_LOCK_TIMEOUT_SECONDS * 1000}"
    # secure_delete overwrites freed space, in which an erased patient's name would remain.
    for pragma in (
        busy_timeout,
        "journal_mode=WAL",
        "synchronous=FULL",
        "foreign_keys=ON",
        "secure_delete=ON",
    ):
        connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite(connection: Connection) -> None:
    is_write = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if is_write else "BEGIN")
