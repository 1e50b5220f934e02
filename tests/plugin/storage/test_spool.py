"""Durability of spool writes."""

import os

import pytest

from plugin.storage.spool import Spool


def test_spool_write_syncs_file_and_directory(tmp_path, monkeypatch):
    spool, synced_inodes = Spool(tmp_path), []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced_inodes.append(os.fstat(descriptor).st_ino)
    )
    path = spool.get_path(spool.write_file([b"one", b"two"]).name)
    assert path.read_bytes() == b"onetwo"
    assert synced_inodes[-2:] == [path.stat().st_ino, path.parent.stat().st_ino]


def test_spool_write_leaves_no_file_after_failure(tmp_path):
    def generate_chunks():
        yield b"one"
        raise OSError("full")

    with pytest.raises(OSError, match="full"):
        Spool(tmp_path).write_file(generate_chunks())
    assert list(Spool(tmp_path).iter_names()) == []
