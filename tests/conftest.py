"""Fixtures that all tests share."""

import fcntl
import os
import tarfile
from functools import partial

import pytest
from hypothesis import HealthCheck, settings

from plugin.core.logging import silence_libraries
from plugin.demo.drawing import FINDING, draw_data_set
from plugin.demo.pacs import EmbeddedPacs
from testkit import requirements
from testkit.harness import ServiceHarness, build_destination
from testkit.orthanc import Orthanc
from testkit.pipeline import open_pipeline
from testkit.postgresql import run_postgresql
from testkit.processes import ANY_FRAME, invoke_command

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
silence_libraries()


def pytest_addoption(parser):
    parser.addoption(
        "--long", action="store_true", help="run the fault and state machine tests at full length"
    )


@pytest.fixture
def is_long_run(request):
    return request.config.getoption("--long")


@pytest.fixture(scope="session")
def postgresql():
    with run_postgresql() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_settings(request):
    """Settings for each database backend."""
    if request.param == "sqlite":
        return {}
    return {"database_url": request.getfixturevalue("postgresql").create_database()}


@pytest.fixture(scope="session")
def build_shared_directory(tmp_path_factory):
    """A function that calls `build(directory)` once for all xdist workers, and returns the path."""
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_TESTRUNUID" in os.environ:  # each worker has a subdirectory of the run's
        run_directory = run_directory.parent

    def build_directory(name, build):
        directory = run_directory / f"shared-{name}"
        with directory.with_suffix(".lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not directory.exists():  # renamed into place, so it is never incomplete
                staging_directory = tmp_path_factory.mktemp(name) / "output"
                build(staging_directory)
                staging_directory.rename(directory)
        return directory

    return build_directory


@pytest.fixture(scope="session")
def drawn(build_shared_directory):
    """A directory of synthetic frames, labelled as if they showed atrophy."""

    def draw_frames(directory):
        draw_data_set(directory, patients=4, frames=3)
        (directory / FINDING).rename(directory / "atrophic")

    return build_shared_directory("drawn", draw_frames)


@pytest.fixture(scope="session")
def bundle(drawn, build_shared_directory):
    train_bundle = partial(invoke_command, "train", drawn, *ANY_FRAME, "--out")
    return build_shared_directory("bundle", train_bundle)


@pytest.fixture(scope="session")
def other_bundle(drawn, build_shared_directory):
    train_bundle = partial(invoke_command, "train", drawn, "--no-evaluate", *ANY_FRAME, "--out")
    return build_shared_directory("other-bundle", train_bundle)


@pytest.fixture(scope="session")
def lag_bundle(build_shared_directory):
    labels_path = requirements.require_data("lag/labels.csv")
    train_bundle = partial(invoke_command, "train", labels_path, "--out")
    return build_shared_directory("lag-bundle", train_bundle)


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    """The unpacked fixtures that Antrum 0.1.0 wrote. Tests copy what they change."""
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(requirements.ROOT / "tests/released/0.1.0/fixtures.tar.xz") as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture
def pacs():
    with EmbeddedPacs() as pacs:
        yield pacs


@pytest.fixture
def harness(tmp_path, bundle, pacs):
    with ServiceHarness(tmp_path, bundle, [build_destination(pacs)]).run() as harness:
        yield harness


@pytest.fixture
def pipeline(tmp_path, bundle):
    with open_pipeline(tmp_path, bundle) as pipeline:
        yield pipeline


@pytest.fixture
def orthanc():
    return Orthanc()
