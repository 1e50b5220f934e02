"""Opening, migrating and closing the database."""

import os
import sys
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from plugin.core.errors import ApplicationError
from plugin.core.events import EventType
from plugin.database.audit_chain import record_event, verify_chain
from plugin.database.engine import Database
from plugin.database.tables import Base
from testkit import requirements
from testkit.harness import ServiceHarness
from testkit.postgresql import run_pgbouncer
from testkit.processes import invoke_command, run_process, run_service, wait_until


@pytest.fixture
def harness(tmp_path, database_settings):
    harness = ServiceHarness(tmp_path, None, **database_settings)
    yield harness
    harness.database.close()


def test_migrations_match_orm_tables(harness):
    with harness.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_open_rejects_database_from_newer_release(harness):
    with harness.database.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(ApplicationError, match="newer Antrum"):
        invoke_command("audit", "verify", "--config", harness.config)


def test_stopped_service_leaves_single_sqlite_file(tmp_path):
    harness = ServiceHarness(tmp_path, None)
    harness.database.close()
    with run_service(harness.config, harness.port):
        wait_until(lambda: "service_started" in harness.config.with_suffix(".log").read_text())
    assert [path.name for path in tmp_path.glob("data/antrum.db*")] == ["antrum.db"]
    assert len(harness.get_events("service_started")) == 1


def test_open_names_read_only_database_file(tmp_path):
    harness = ServiceHarness(tmp_path, None)
    (path := tmp_path / "data/antrum.db").chmod(0o400)
    # Root ignores file modes unless it drops CAP_DAC_OVERRIDE.
    command_prefix = (
        [requirements.require_tool("setpriv"), "--bounding-set=-dac_override"]
        if os.geteuid() == 0
        else []
    )
    process = run_process(
        *command_prefix, sys.executable, "-m", "plugin", "status", "--config", harness.config
    )
    assert process.returncode == 1
    assert f"may not write to {path}" in process.stderr


def test_two_services_share_one_pgbouncer_connection(tmp_path, postgresql):
    with run_pgbouncer(postgresql.create_database()) as url:
        installation = ServiceHarness(tmp_path, None, database_url=url).installation
        with (
            closing(installation.database) as first,
            closing(Database.open(installation.settings)) as second,
        ):
            for database in [first, second] * 8:  # psycopg would prepare a statement's sixth use
                with database.begin_write() as session:
                    record_event(session, EventType.SERVICE_STARTED)
            with first.begin_read() as session:
                assert verify_chain(session).length == 16
                assert session.scalar(text("SHOW lock_timeout")) == "20s"


def test_open_keeps_options_of_postgresql_url(tmp_path, postgresql):
    url = f"{postgresql.create_database()}?options=-c%20lock_timeout%3D7s"
    database = ServiceHarness(tmp_path, None, database_url=url).database
    with closing(database), database.begin_write() as session:
        assert session.scalar(text("SHOW lock_timeout")) == "7s"
