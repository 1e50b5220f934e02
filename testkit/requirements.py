"""External requirements of tests. A missing one skips the test locally, and fails it in CI."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def skip_or_fail(requirement):
    if os.environ.get("CI"):
        pytest.fail(f"CI needs {requirement}")
    pytest.skip(f"needs {requirement}")


def require_data(name):
    """Return the path of the test data `name`."""
    path = Path(os.environ.get("ANTRUM_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        skip_or_fail(f"the test data {name} (see docs/development.md)")
    return path


def require_tool(name):
    """Return a program's path, outside the virtual environment: pynetdicom shadows DCMTK there."""
    directories = [
        directory
        for directory in os.get_exec_path()
        if Path(directory) != Path(sys.executable).parent
    ]
    search_path = os.pathsep.join([*directories, "/usr/sbin"])
    return shutil.which(name, path=search_path) or skip_or_fail(name)


def require_file(path):
    return Path(path) if Path(path).exists() else skip_or_fail(str(path))
