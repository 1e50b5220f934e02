"""Password authentication."""

import pytest
from sqlalchemy import select

from plugin.auth import passwords
from plugin.auth.users import set_password
from plugin.core.events import SERVICE
from plugin.database.tables import UserSession
from testkit.harness import PASSWORD, ServiceHarness


@pytest.mark.parametrize("new_password", ["another password", None])
def test_log_in_creates_no_session_if_password_changes_during_verification(
    tmp_path, monkeypatch, new_password
):
    harness = ServiceHarness(tmp_path, None)
    harness.add_user()
    verify_password = passwords._verify_password

    def change_and_verify(password_hash, password):
        set_password(harness.database, "reviewer", new_password, SERVICE)
        return verify_password(password_hash, password)

    monkeypatch.setattr(passwords, "_verify_password", change_and_verify)
    with pytest.raises(passwords.LoginError):
        passwords.log_in(harness.database, "reviewer", PASSWORD, "127.0.0.1")
    with harness.database.begin_read() as session:
        assert session.scalars(select(UserSession)).all() == []
