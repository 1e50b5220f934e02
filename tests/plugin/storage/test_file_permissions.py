"""Files with patient data are accessible to their owner only."""

import os
from contextlib import closing

import pytest

from plugin.core.errors import ApplicationError
from plugin.core.settings import Settings
from plugin.database.engine import Database
from plugin.demo import run as demo
from testkit.permissions import get_mode
from testkit.processes import invoke_command

PRIVATE_DATABASE_MODES = {"audit.db": 0o600, "audit.db-wal": 0o600, "audit.db-shm": 0o600}


@pytest.fixture(autouse=True)
def _set_default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture(params=["sqlite:///{}", "sqlite:///file:{}?uri=true"])
def settings(request, tmp_path):
    database_url = request.param.format(tmp_path / "audit.db")
    return Settings(data_dir=tmp_path / "data", database_url=database_url)


def get_database_modes(directory):
    return {path.name: get_mode(path) for path in directory.glob("audit.db*")}


def test_sqlite_database_url_is_created_private(tmp_path, settings):
    with closing(Database.open(settings)):
        assert get_database_modes(tmp_path) == PRIVATE_DATABASE_MODES


def test_existing_sqlite_files_are_made_private(tmp_path, settings):
    with closing(Database.open(settings)):
        for path in tmp_path.glob("audit.db*"):
            path.chmod(0o644)
        Database.open(settings, create=False).close()
        assert get_database_modes(tmp_path) == PRIVATE_DATABASE_MODES


def test_sqlite_database_url_is_not_created_without_create(tmp_path, settings):
    with pytest.raises(ApplicationError, match="There is no database at"):
        Database.open(settings, create=False)
    assert list(tmp_path.iterdir()) == []


def test_predict_writes_private_heat_maps(tmp_path, bundle, drawn):
    invoke_command(
        "predict", drawn / "atrophic", "--bundle", bundle, "--heat-maps", tmp_path / "maps"
    )
    modes = {(path.is_dir(), get_mode(path)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_demo_directory_is_private_with_user_images(tmp_path, drawn):
    demo._reset_output_directory(tmp_path / "demo", drawn)
    assert get_mode(tmp_path / "demo") == 0o700
