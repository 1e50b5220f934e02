"""The sample settings files start a service that has no model."""

import tomllib

import pytest
import requests

from testkit.harness import ServiceHarness
from testkit.processes import find_free_port
from testkit.requirements import ROOT


@pytest.mark.parametrize("path", ["configs/antrum.toml", "configs/compose/antrum.toml"])
def test_sample_config_starts_without_model(tmp_path, path):
    """Only the addresses and the storage locations are replaced."""
    values = tomllib.loads((ROOT / path).read_text())
    for table in (values["listener"], values["web"], *values["destinations"]):
        table.update(host="127.0.0.1", port=find_free_port())
    values["data_dir"] = "data"
    values.pop("database_url", None)
    with ServiceHarness(tmp_path, values.pop("bundle", None), **values).run() as harness:
        assert requests.get(f"{harness.url}/healthz").status_code == 200
        assert harness.get_events("service_started")[0]["model"] is None
