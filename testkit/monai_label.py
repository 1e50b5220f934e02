"""MONAI Label's server, and its clients: the review page, a user session and the Python one."""

import json
import sys
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location

import requests
from playwright.sync_api import expect

from testkit import requirements
from testkit.harness import PASSWORD
from testkit.processes import find_free_port, run_server

ENVIRONMENT = requirements.ROOT / ".cache/monai-label"


@contextmanager
def run_monai_label(harness):
    """Run `antrum label` for `harness`, and yield its URL."""
    port = find_free_port()
    command = ["label", "--config", harness.config, "--port", port, "--environment", ENVIRONMENT]
    with run_server(
        [sys.executable, "-m", "plugin", *command],
        port,
        harness.config.with_name("label.log"),
        timeout_seconds=1500,  # the first start installs MONAI Label
    ):
        yield f"http://127.0.0.1:{port}"


def _load_module(name, path):
    (file,) = ENVIRONMENT.glob(f"lib/*/site-packages/{path}")
    spec = spec_from_file_location(name, file)
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def create_client(url, headers, directory):
    """Return a MONAILabelClient that uses the token in `headers`."""
    _load_module("cgi", "cgi.py")
    module = _load_module("monai_label_client", "monailabel/client/client.py")
    client = module.MONAILabelClient(url, str(directory))
    token_type, access_token = headers["Authorization"].split()
    client.update_auth({"token_type": token_type, "access_token": access_token})
    return client


def save_label(client, image_id, label, directory):
    (file := directory / "label.json").write_text(json.dumps({"label": label}))
    return client.save_label(image_id, str(file))


def open_user_session(url, name):
    """Return an HTTP session that is logged in as the review page would be."""
    session = requests.Session()
    session.post(f"{url}/review/session", {"name": name, "password": PASSWORD}).raise_for_status()
    session.headers["X-CSRF-Token"] = session.get(f"{url}/review/session").json()["csrf"]
    return session


class ReviewPage:
    """The review page, in the Playwright `page`."""

    def __init__(self, page):
        self.page = page
        self.main = page.locator("#review")

    def log_in(self, name):
        self.page.get_by_label("Name").fill(name)
        self.page.get_by_label("Password").fill(PASSWORD)
        self.page.keyboard.press("Enter")

    def wait_for_frame(self, state="ready"):
        """Wait until the page is in `state`, and return the ID of its frame."""
        self.page.locator(f"#review[data-state={state}]").wait_for()
        return self.main.get_attribute("data-frame")

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def wait_for_status(self, text):
        expect(self.page.locator("#status")).to_contain_text(text, timeout=30_000)

    def assert_fits_viewport(self):
        """Assert that nothing needs scrolling: the page, its sidebar or an open dialog."""
        overflowing_elements = self.page.evaluate(
            """[...document.querySelectorAll("html, aside, dialog, .tools, button")]
                .filter((e) => e.scrollHeight > e.clientHeight || e.scrollWidth > e.clientWidth)
                .map((e) => e.id || e.className || e.tagName)"""
        )
        assert overflowing_elements == []
