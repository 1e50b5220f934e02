"""A bundle in `monaibundle`, the sample app that comes with MONAI Label."""

import os
import shutil
import sys

import pytest
import requests

from plugin.operations.monai_label_launcher import install_monai_label
from testkit import requirements
from testkit.processes import find_free_port, run_process, run_server
from tests.monai_bundle.helpers import list_probabilities, run_predict

# Not the environment of `antrum label`, which another test process may be installing.
ENVIRONMENT = requirements.ROOT / ".cache/monaibundle"
APP_PACKAGES = (
    "expiring-dict",
    "lazy-loader",
    "nibabel",
    "scikit-image",
    "shapely",
    "sortedcontainers",
)


@pytest.mark.install
def test_monaibundle_app_infers_results_of_predict(bundle, drawn, tmp_path):
    python = install_monai_label(ENVIRONMENT, print)
    pip_command = sys.executable, "-m", "pip", "--python", python, "install", "--no-deps"
    run_process(*pip_command, *APP_PACKAGES, check=True)
    app = shutil.copytree(ENVIRONMENT / "monailabel/sample-apps/monaibundle", tmp_path / "app")
    shutil.copytree(bundle, app / "model/antrum")
    (studies := tmp_path / "studies").mkdir()
    for label in ("atrophic", "normal"):
        source = min((drawn / label).glob("*/*"))
        shutil.copy(source, studies / f"{label}{source.suffix}")
    (studies / "unreadable.png").touch()
    environment = os.environ | {
        "FASTAPI_OTEL_AUTO_CONFIGURE": "false",
        "MONAI_LABEL_APP_DIR": str(app),
        "MONAI_LABEL_STUDIES": str(studies),
        "MONAI_LABEL_SESSIONS": "false",
        # With any source but the default, MONAI Label does not look up the model zoo.
        "MONAI_LABEL_APP_CONF": '{"models": "antrum", "zoo_source": "ngc"}',
    }
    port = find_free_port()
    command = [python, "-m", "uvicorn", "monailabel.app:app", "--port", port]
    with run_server(command, port, tmp_path / "log", timeout_seconds=300, env=environment):
        responses = [
            requests.post(f"http://127.0.0.1:{port}/infer/antrum", params={"image": name}).json()
            for name in ("atrophic", "normal", "unreadable")
        ]

    labels = [[each["label"] for each in response["prediction"]] for response in responses]
    assert labels == [["atrophic"], ["normal"], []]
    assert [response["pred"] for response in responses] == [1, 0, 3]
    for response, expected in zip(responses, run_predict(bundle, studies), strict=True):
        (actual,) = response["frames"]
        assert list_probabilities(actual) == pytest.approx(list_probabilities(expected), abs=1e-3)
