"""A service process survives the deletion of its fork server's socket."""

import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import requests

from testkit.dicom import build_study, filter_results, get_report_text
from testkit.harness import ServiceHarness, build_destination
from testkit.permissions import get_mode
from testkit.processes import run_server, wait_until


@contextmanager
def serve_with_tmpdir(harness):
    # Not in tmp_path: multiprocessing ignores a TMPDIR that is too long for a socket address.
    with tempfile.TemporaryDirectory() as parent:
        (tmpdir := Path(parent) / "tmp").mkdir()
        arguments = [sys.executable, "-m", "plugin", "serve", "--config", harness.config]
        log_path = harness.config.with_suffix(".log")
        with run_server(
            arguments, harness.port, log_path, os.environ | {"TMPDIR": str(tmpdir)}
        ) as process:
            wait_until(lambda: "service_started" in log_path.read_text())
            assert list(tmpdir.glob("pymp-*/sock-*"))
            yield psutil.Process(process.pid), tmpdir
        assert "Traceback" not in log_path.read_text()


def empty_directory(directory):
    shutil.rmtree(directory)
    directory.mkdir()


@pytest.mark.parametrize("delete", [empty_directory, shutil.rmtree])
def test_worker_is_replaced_after_tmpdir_is_deleted(tmp_path, bundle, pacs, delete):
    harness = ServiceHarness(tmp_path, bundle, [build_destination(pacs)])
    with serve_with_tmpdir(harness) as (service, tmpdir):
        (worker,) = [worker for child in service.children() for worker in child.children()]
        old_fork_server = worker.parent()
        delete(tmpdir)
        worker.kill()
        wait_until(lambda: not worker.is_running())
        pacs.send_images(build_study(), harness.port)
        harness.wait_for_states("delivered")
        assert "seen in 4 of 4" in get_report_text(filter_results(pacs.received, "report")[-1])
        assert [get_mode(path.parent) for path in tmpdir.glob("pymp-*/sock-*")] == [0o700]
        wait_until(lambda: not old_fork_server.is_running())


def test_training_starts_after_tmpdir_is_emptied(tmp_path, bundle):
    harness = ServiceHarness(tmp_path, bundle)
    url, headers = f"{harness.url}/api/training", harness.create_token("--label")
    with serve_with_tmpdir(harness) as (service, tmpdir):
        (worker,) = [worker for child in service.children() for worker in child.children()]
        empty_directory(tmpdir)
        assert requests.post(url, headers=headers).status_code == 202
        wait_until(lambda: requests.get(url, headers=headers).json()["state"] != "running")
        assert "No study has a label yet" in requests.get(url, headers=headers).json()["message"]
        assert worker.is_running()
