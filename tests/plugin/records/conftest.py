import pytest

from testkit.record_system import run_record_system


@pytest.fixture(scope="package")
def shared_record_system(tmp_path_factory):
    with run_record_system(tmp_path_factory.mktemp("record-system")) as system:
        yield system


@pytest.fixture
def record_system(shared_record_system):
    shared_record_system.send_request("reset")
    return shared_record_system
