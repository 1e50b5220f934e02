"""Helpers for tests of file permissions."""

import os
import stat
import sys

from testkit import requirements
from testkit.processes import run_process


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def run_unprivileged(*arguments):
    """Run `antrum` in a process that file permissions apply to, even if the tests run as root."""
    capabilities = "-dac_override,-dac_read_search"
    prefix = []
    if os.geteuid() == 0:
        prefix = [
            requirements.require_tool("setpriv"),
            "--bounding-set",
            capabilities,
            "--inh-caps",
            capabilities,
        ]
    return run_process(*prefix, sys.executable, "-m", "plugin", *arguments)
