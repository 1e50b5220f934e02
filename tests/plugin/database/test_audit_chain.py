"""The audit chain, and its verification by `antrum audit verify`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy.exc import DBAPIError

from plugin.core.errors import ApplicationError
from plugin.database.audit_chain import record_event
from testkit.harness import ServiceHarness
from testkit.processes import invoke_command, run_antrum


@pytest.fixture
def harness(tmp_path, database_settings):
    harness = ServiceHarness(tmp_path, None, **database_settings)
    for number in range(5):
        with harness.database.begin_write() as session:
            record_event(session, "step", number=number)
    yield harness
    harness.database.close()


def execute_sql(harness, script):
    with harness.database.engine.begin() as connection:
        for statement in script.split(";"):
            connection.exec_driver_sql(statement)


def execute_sql_without_triggers(harness, script):
    triggers = {
        "sqlite": "DROP TRIGGER events_no_update; DROP TRIGGER events_no_delete",
        "postgresql": "DROP TRIGGER events_append_only ON events",
    }
    execute_sql(harness, f"{triggers[harness.database.engine.name]}; {script}")


def run_audit_verify(harness):
    return invoke_command("audit", "verify", "--config", harness.config).stdout


@pytest.mark.parametrize("statement", ["UPDATE events SET actor = 'x'", "DELETE FROM events"])
def test_events_are_append_only(harness, statement):
    with pytest.raises(DBAPIError, match="append-only"):
        execute_sql(harness, statement)
    assert "whole: 5 events" in run_audit_verify(harness)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        *(
            (f"UPDATE events SET {column} = 7 WHERE id = 3", "event 3 has been changed")
            for column in ("at", "kind", "actor", "study_id", "details", "hash")
        ),
        ("DELETE FROM events WHERE id = 1", "event 1 is missing"),
        ("DELETE FROM events WHERE id = 3", "event 3 is missing"),
        ("DELETE FROM events WHERE id = 5", "event 5 is missing"),
        ("DELETE FROM events", "event 1 is missing"),
        (
            "DELETE FROM events WHERE id = 5; UPDATE chain SET length = 4",
            "does not match the chain head",
        ),
        ("DELETE FROM chain", "chain head is missing"),
    ],
)
def test_verify_detects_edited_or_removed_event(harness, statement, message):
    execute_sql_without_triggers(harness, statement)
    with pytest.raises(ApplicationError, match=message):
        run_audit_verify(harness)


def test_verify_with_recorded_head_detects_truncation_and_rewrite(harness):
    head = harness.run_command("audit", "head").strip()
    with harness.database.begin_write() as session:
        record_event(session, "later")
    assert "whole: 6 events" in harness.run_command("audit", "verify", "--head", head)

    fourth_hash = "(SELECT hash FROM events WHERE id = 4)"
    execute_sql_without_triggers(
        harness,
        f"DELETE FROM events WHERE id > 4; UPDATE chain SET length = 4, hash = {fourth_hash}",
    )
    assert "whole: 4 events" in run_audit_verify(harness)
    with pytest.raises(ApplicationError, match="truncated"):
        harness.run_command("audit", "verify", "--head", head)
    with harness.database.begin_write() as session:
        record_event(session, "forged")
    with pytest.raises(ApplicationError, match="rewritten"):
        harness.run_command("audit", "verify", "--head", head)


def test_concurrent_writers_keep_chain_intact(harness, tmp_path, database_settings):
    def record_events(database):
        for _ in range(25):
            with database.begin_write() as session:
                record_event(session, "step")

    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                record_events,
                [ServiceHarness(tmp_path, None, **database_settings).database for _ in range(4)],
            )
        )
    assert "whole: 105 events" in run_audit_verify(harness)


def test_verify_fails_for_missing_database(tmp_path):
    (tmp_path / "antrum.toml").write_text('data_dir = "typo"')
    process = run_antrum("audit", "verify", "--config", tmp_path / "antrum.toml")
    assert process.returncode == 1
    assert process.stderr.startswith("Error: There is no database at")
