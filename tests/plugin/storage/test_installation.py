"""Opening an installation that another account owns."""

import os

import pytest

from plugin.core.errors import ApplicationError
from testkit.harness import ServiceHarness


def test_root_cannot_open_installation_of_other_account_but_can_restore_its_backup(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    (target_directory := tmp_path / "new").mkdir()
    harness = ServiceHarness(tmp_path, None)
    harness.run_command("backup", tmp_path / "backup")
    for directory in ("data", "backup"):
        os.chown(tmp_path / directory / "spool", 12345, -1)
    with pytest.raises(ApplicationError, match="sudo -u '#12345'"):
        harness.run_command("status")
    restored = ServiceHarness(target_directory, None)
    restored.run_command("restore", tmp_path / "backup")
    assert len(restored.get_events("backup_started")) == 1
