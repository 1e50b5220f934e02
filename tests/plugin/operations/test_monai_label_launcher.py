"""The options of `antrum label`."""

import pytest

from plugin.core.errors import ApplicationError
from testkit.harness import ServiceHarness


def test_label_rejects_non_loopback_host_without_tls(tmp_path):
    harness = ServiceHarness(tmp_path, None)
    with pytest.raises(ApplicationError, match=r"needs \[web.tls\]"):
        harness.run_command("label", "--host", "0.0.0.0")
