"""`antrum backup` and `antrum restore`, with overlapping paths and damaged files."""

import errno
import os
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from monai_bundle.inference.manifest import CARD_FRAMES_PATH, METADATA_PATH, Bundle
from plugin import registry
from plugin.core.errors import ApplicationError
from plugin.core.events import SERVICE
from plugin.pipeline.ingest import Ingestor
from plugin.storage.spool import Spool
from testkit import dicom
from testkit.harness import ServiceHarness
from testkit.permissions import run_unprivileged
from testkit.processes import invoke_command

SPOOL_ERROR = "1 spool files are missing or damaged"


def read_tree(directory):
    return {
        path.relative_to(directory): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
    }


def read_spool(data_dir):
    return {path.name: path.read_bytes() for path in data_dir.glob("spool/*/*/*")}


def list_spool_files(data_dir):
    return sorted(data_dir.glob("spool/*/*/*"))


def list_model_hashes(data_dir):
    return {Bundle.open(path).hash for path in data_dir.glob("models/*")}


def make_unreadable(path):
    """Reading the first page of /proc/self/mem fails with EIO, for root too."""
    path.unlink()
    path.symlink_to("/proc/self/mem")


def append_newline(path):
    path.write_bytes(path.read_bytes() + b"\n")


parametrize_damage = pytest.mark.parametrize("damage", [os.unlink, append_newline, make_unreadable])


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    harness = ServiceHarness(tmp_path / "source", None)
    for image in dicom.build_study(3):
        Ingestor(harness.installation).store_object(
            [dicom.encode_dataset(image)], "PACS", "127.0.0.1"
        )
    harness.data_dir = harness.installation.settings.data_dir
    return harness


@pytest.fixture
def hashes(source, bundle, other_bundle):
    retired, active = Bundle.open(other_bundle), Bundle.open(bundle)
    for model in (retired, active):
        registry.add_model(source.installation, model, "test", SERVICE)
        registry.activate_model(source.installation, model, SERVICE)
    return SimpleNamespace(retired=retired.hash, active=active.hash)


@pytest.fixture
def backup(tmp_path, source):
    source.run_command("backup", tmp_path / "backup")
    return tmp_path / "backup"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


def write_config(data_dir, directory, database_path=None):
    lines = [f'data_dir = "{data_dir}"']
    if database_path:
        lines.append(f'database_url = "sqlite:///{database_path}"')
    (config := directory / "restore.toml").write_text("\n".join(lines))
    return config


def run_restore(backup, data_dir, database_path=None):
    config = write_config(data_dir, backup.parent, database_path)
    return invoke_command("restore", backup, "--config", config)


@pytest.mark.parametrize(
    ("data_dir", "database_path", "symlink"),
    [
        ("backup", None, None),
        ("backup/new/data", None, None),
        (".", None, None),
        ("target/../backup", None, None),
        ("target", None, ("target", "backup")),
        ("target", None, ("target/spool", "backup/spool")),
        ("target", None, ("target/spool/v1", "backup/spool/v1")),
        ("target", None, ("target/models", "backup/models")),
        ("target", None, ("target/antrum.db", "backup/antrum.db")),
        ("target", "backup/antrum.db", None),
        ("target", "backup/new.db", None),
        ("target", "link/new.db", ("link", "backup")),
    ],
)
def test_restore_refuses_storage_that_overlaps_backup(
    tmp_path, backup, data_dir, database_path, symlink
):
    if symlink:
        (tmp_path / symlink[0]).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / symlink[0]).symlink_to(tmp_path / symlink[1])
    expected = read_tree(backup)
    with pytest.raises(ApplicationError, match="overlaps the backup"):
        run_restore(backup, tmp_path / data_dir, database_path and tmp_path / database_path)
    assert read_tree(backup) == expected


def test_restore_refuses_database_hard_linked_to_backup(backup, target):
    shutil.copytree(backup, target, copy_function=os.link)
    with pytest.raises(ApplicationError, match="overlaps the backup"):
        run_restore(backup, target)


def test_backup_refuses_directory_inside_data_dir(source):
    with pytest.raises(ApplicationError, match="overlaps the backup"):
        source.run_command("backup", source.data_dir / "spool/backup")
    assert not (source.data_dir / "spool/backup").exists()


@parametrize_damage
def test_restore_keeps_intact_target_file_if_backup_copy_is_damaged(source, backup, target, damage):
    shutil.copytree(backup / "spool", target / "spool")
    damage(list_spool_files(backup)[0])
    assert "and 3 files" in run_restore(backup, target).stdout
    assert read_spool(target) == read_spool(source.data_dir)


@parametrize_damage
def test_restore_replaces_damaged_target_file(backup, target, damage):
    shutil.copytree(backup / "spool", target / "spool")
    damage(list_spool_files(target)[0])
    run_restore(backup, target)
    assert read_spool(target) == read_spool(backup)


@parametrize_damage
def test_restore_never_overwrites_with_damaged_copy(backup, target, damage):
    shutil.copytree(backup / "spool", target / "spool")
    list_spool_files(target)[0].write_bytes(b"partly recoverable")
    expected = read_spool(target)
    damage(list_spool_files(backup)[0])
    with pytest.raises(ApplicationError, match=SPOOL_ERROR):
        run_restore(backup, target)
    assert read_spool(target) == expected


@parametrize_damage
def test_damaged_spool_file_does_not_stop_the_others(tmp_path, source, target, damage):
    expected, damaged_path = read_spool(source.data_dir), list_spool_files(source.data_dir)[0]
    del expected[damaged_path.name]
    damage(damaged_path)
    with pytest.raises(ApplicationError, match=SPOOL_ERROR):
        source.run_command("backup", tmp_path / "backup")
    with pytest.raises(ApplicationError, match=SPOOL_ERROR):
        run_restore(tmp_path / "backup", target)
    assert read_spool(target) == expected


def test_restore_can_be_repeated_after_write_error(backup, target, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Spool, "write_file", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            run_restore(backup, target)
    run_restore(backup, target)
    assert read_spool(target) == read_spool(backup)


def test_restore_does_not_modify_backup(backup, target):
    with closing(sqlite3.connect(backup / "antrum.db")) as connection:
        connection.execute("PRAGMA journal_mode=DELETE")  # opening it in place would set WAL
    expected = read_tree(backup)
    run_restore(backup, target)
    assert read_tree(backup) == expected


def test_restore_reads_read_only_backup(tmp_path, hashes, backup, target):
    for path in (backup, *backup.rglob("*")):
        path.chmod(0o500 if path.is_dir() else 0o400)
    process = run_unprivileged("restore", backup, "--config", write_config(target, tmp_path))
    assert process.returncode == 0, process.stderr
    assert read_spool(target) == read_spool(backup)
    assert list_model_hashes(target) == {hashes.retired, hashes.active}


def test_restore_rejects_truncated_database(backup, target):
    (backup / "antrum.db").write_bytes(b"")
    with pytest.raises(ApplicationError, match=r"antrum\.db is empty"):
        run_restore(backup, target)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (".", shutil.rmtree),
        ("models/head.onnx", append_newline),
        ("models/head.onnx", make_unreadable),
        (METADATA_PATH, append_newline),
    ],
)
def test_damaged_retired_model_is_a_warning(tmp_path, source, hashes, target, name, damage):
    damage(source.data_dir / "models" / hashes.retired / name)
    for result in (
        invoke_command("backup", tmp_path / "backup", "--config", source.config),
        run_restore(tmp_path / "backup", target),
    ):
        assert result.exit_code == 0
        assert "Warning: The inactive model 1" in result.stderr
        assert hashes.retired in result.stderr
    assert list_model_hashes(target) == {hashes.active}
    assert read_spool(target) == read_spool(source.data_dir)


def test_damaged_active_model_is_an_error_after_copying_the_rest(tmp_path, source, hashes, target):
    shutil.rmtree(source.data_dir / "models" / hashes.active)
    with pytest.raises(ApplicationError, match=f"The active model 2 .*{hashes.active}"):
        source.run_command("backup", tmp_path / "backup")
    with pytest.raises(ApplicationError, match=f"The active model 2 .*{hashes.active}"):
        run_restore(tmp_path / "backup", target)
    assert list_model_hashes(target) == {hashes.retired}
    assert read_spool(target) == read_spool(source.data_dir)


def test_restore_keeps_intact_target_model_if_backup_copy_is_missing(hashes, backup, target):
    target.mkdir()
    shutil.move(backup / "models", target / "models")
    assert "Warning" not in run_restore(backup, target).stderr
    assert list_model_hashes(target) == {hashes.retired, hashes.active}


def test_unreadable_card_file_does_not_exclude_its_model(tmp_path, source, hashes):
    (source.data_dir / "models" / hashes.active / "docs/roc.png").chmod(0)
    process = run_unprivileged("backup", tmp_path / "backup", "--config", source.config)
    assert (process.returncode, "roc.png is unreadable" in process.stderr) == (0, True)
    assert list_model_hashes(tmp_path / "backup") == {hashes.retired, hashes.active}


def test_backup_and_restore_keep_stored_card_frames(tmp_path, source, hashes, target):
    (source.data_dir / "models" / hashes.active / CARD_FRAMES_PATH).write_bytes(b"frames")
    source.run_command("backup", tmp_path / "backup")
    run_restore(tmp_path / "backup", target)
    assert (target / "models" / hashes.active / CARD_FRAMES_PATH).read_bytes() == b"frames"
