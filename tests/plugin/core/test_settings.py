"""Loading the settings file, and checking it with `antrum check`."""

import re
import shutil

import pytest

from plugin.core.errors import ApplicationError
from plugin.core.settings import load_settings
from testkit import requirements
from testkit.harness import ServiceHarness, build_destination
from testkit.processes import find_free_port, invoke_command

PACS_DESTINATION = '[[destinations]]\nae_title = "PACS"\nhost = "127.0.0.1"\nport = 4242\n'


def test_load_settings_gives_example_relative_paths_and_loopback_hosts():
    settings = load_settings(requirements.ROOT / "configs/antrum.toml")
    assert settings.data_dir == requirements.ROOT / "configs/data"
    assert (settings.listener.host, settings.web.host) == ("127.0.0.1", "127.0.0.1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[listener]\nquiet_secnods = 3",
            "listener.quiet_secnods: no such setting; did you mean quiet_seconds?",
        ),
        (
            PACS_DESTINATION + "prot = 1",
            "destinations[1].prot: no such setting; did you mean port?",
        ),
        ('[web]\nbundle = "b"', "web.bundle: this setting belongs under another heading"),
        ('[listener]\nae_title = "A_TITLE_THAT_IS_TOO_LONG"', "1 to 16"),
        ('[listener.caller_addresses]\nPAX = ["127.0.0.1"]', "PAX, who is not in allowed_callers"),
        ('[[destinations]]\nhost = "127.0.0.1"', "either ae_title, host and port, or a url"),
        (PACS_DESTINATION + PACS_DESTINATION, "two destinations are called PACS"),
        (PACS_DESTINATION + 'tls = {trusted = "none.pem"}', "none.pem does not exist"),
        (PACS_DESTINATION + 'tls = {trusted = "antrum.toml"}', "not PEM certificates"),
        ("[listener", "is not TOML"),
    ],
)
def test_load_settings_names_invalid_setting(tmp_path, text, message):
    (tmp_path / "antrum.toml").write_text(f'data_dir = "data"\n{text}')
    with pytest.raises(ApplicationError, match=re.escape(message)):
        load_settings(tmp_path / "antrum.toml")


def test_check_passes_valid_installation(tmp_path, bundle, pacs):
    result = invoke_command(
        "check", "--config", ServiceHarness(tmp_path, bundle, [build_destination(pacs)]).config
    )
    assert result.exit_code == 0
    assert "finds: Atrophic gastritis" in result.stdout
    assert not pacs.received


def test_check_reports_every_error(tmp_path, bundle):
    shutil.copytree(bundle, tmp_path / "bundle")
    (tmp_path / "bundle/models/head.onnx").write_bytes(b"truncated")
    destinations = [
        {"ae_title": "OFFLINE", "host": "127.0.0.1", "port": find_free_port()},
        {"name": "web", "url": f"http://127.0.0.1:{find_free_port()}/dicom-web"},
    ]
    result = invoke_command(
        "check", "--config", ServiceHarness(tmp_path, tmp_path / "bundle", destinations).config
    )
    errors = [line for line in result.stdout.splitlines() if line.startswith("fix")]
    assert result.exit_code == 1
    assert ["Connection refused" in error for error in errors] == [True, True, False]
    assert "head.onnx has changed" in errors[2]
