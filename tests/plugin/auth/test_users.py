"""Adding and changing users."""

import pytest

from plugin.auth import users
from plugin.core.errors import ApplicationError, ConflictError
from plugin.core.events import Principal, PrincipalType
from plugin.database.tables import Role
from testkit.harness import PASSWORD, ServiceHarness

CONSOLE_USER = Principal(PrincipalType.USER, "first")


@pytest.fixture
def harness(tmp_path):
    return ServiceHarness(tmp_path, None)


def list_access_levels(harness):
    return [user.access_level for user in users.list_users(harness.database)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [((), "admin"), (("--role", "reviewer"), "reviewer"), (("--blind",), "blind reviewer")],
)
def test_add_user_makes_only_first_user_admin_by_default(harness, options, expected):
    assert not users.has_users(harness.database)
    harness.run_command("user", "add", "first", *options, input=f"{PASSWORD}\n")
    harness.run_command("user", "add", "second", input=f"{PASSWORD}\n")
    assert list_access_levels(harness) == [expected, "reviewer"]


def test_change_command_audits_changed_attributes_only(harness):
    harness.add_user("first", "--blind")
    for _ in range(2):
        harness.run_command("user", "change", "First", "--role", "admin", "--no-blind")
    (event,) = harness.get_events("user_changed")
    del event["actor"]
    assert event == {
        "name": "first",
        "role": "admin",
        "previous_role": "reviewer",
        "blind": False,
        "previous_blind": True,
    }


@pytest.mark.parametrize(
    ("initial_options", "options"),
    [(("--blind",), ("--role", "admin")), (("--role", "admin"), ("--blind",))],
)
def test_change_command_rejects_blind_admin(harness, initial_options, options):
    harness.add_user("first", *initial_options)
    with pytest.raises(ApplicationError, match="cannot be blind"):
        harness.run_command("user", "change", "first", *options)


def test_only_shell_can_remove_last_enabled_admin(tmp_path, database_settings):
    harness = ServiceHarness(tmp_path, None, **database_settings)
    for name in ("first", "second"):
        harness.add_user(name, "--role", "admin")
    users.set_password(harness.database, "second", None, CONSOLE_USER)
    with pytest.raises(ApplicationError, match="last enabled admin"):
        users.update_user(harness.database, "first", CONSOLE_USER, role=Role.REVIEWER)
    harness.run_command("user", "change", "first", "--role", "reviewer")
    assert list_access_levels(harness) == ["reviewer", "admin"]


def test_update_user_rejects_outdated_access_level(harness):
    harness.add_user("second")
    with pytest.raises(ConflictError, match="changed to reviewer"):
        users.update_user(
            harness.database, "second", CONSOLE_USER, role=Role.ADMIN, expected_access_level="admin"
        )
