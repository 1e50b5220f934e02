"""Error pages, logging out, and the page that a login returns to."""

import html
import re

import pytest
import requests

from plugin.web.console import status
from plugin.web.console.local_paths import validate_local_path
from testkit.console import ConsoleClient
from testkit.harness import PASSWORD
from testkit.pipeline import open_pipeline
from tests.plugin.web.pipeline_console import get_page_text, serve_console


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with (
        open_pipeline(tmp_path_factory.mktemp("errors"), None) as pipeline,
        serve_console(pipeline) as harness,
    ):
        yield harness


@pytest.fixture(scope="module")
def admin(harness):
    return ConsoleClient(harness, "admin", "--role", "admin")


@pytest.mark.parametrize(
    ("path", "status_code", "message"),
    [
        ("/unknown", 404, "There is no page at this address."),
        ("/static/unknown.css", 404, "There is no page at this address."),
        ("/logout", 405, "This address cannot be used that way."),
        ("/studies/abc", 422, "There is no page at this address."),
        ("/status?hold=abc", 422, "The field “hold” must be a whole number."),
        ("/status?hold=0", 422, "The field “hold” must be at least 1."),
    ],
)
def test_error_page_has_navigation_message_and_link_back(admin, path, status_code, message):
    response = admin.http.get(admin.url + path, headers={"Referer": f"{admin.url}/?search=a"})
    assert response.status_code == status_code
    assert f'<p role="alert">{message}' in response.text
    assert 'href="/?search=a">Back' in response.text
    assert "Worklist Status Models Users Tokens Setup" in get_page_text(response)


def test_error_page_without_login_has_navigation_and_no_foreign_link(harness):
    response = requests.get(f"{harness.url}/unknown", headers={"Referer": "http://example.test/a"})
    assert "Worklist Status" in get_page_text(response)
    assert "Back to" not in response.text


def test_unexpected_error_renders_page_without_its_details(admin, monkeypatch):
    def raise_error(*arguments):
        raise RuntimeError("internal detail")

    monkeypatch.setattr(status, "open_overview", raise_error)
    response = admin.get("/status")
    assert (response.status_code, response.headers["Cache-Control"]) == (500, "no-store")
    assert "Log out Something went wrong" in get_page_text(response)
    assert "internal detail" not in response.text


def test_logout_accepts_stale_token_only_from_same_origin(harness):
    user = ConsoleClient(harness, "leaving")
    url, cookies = f"{harness.url}/logout", user.http.cookies.copy()
    for headers in ({}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}):
        assert user.http.post(url, {"csrf": "stale"}, headers=headers).status_code == 403
    assert user.get("/status").status_code == 200
    for _ in ("open session", "ended session"):
        headers = {"Origin": harness.url}
        response = requests.post(url, {"csrf": "stale"}, headers=headers, cookies=cookies)
        assert (response.status_code, response.url) == (200, f"{harness.url}/login")
        assert requests.get(harness.url, cookies=cookies).status_code == 401
    assert "Set-Cookie" not in requests.post(url, allow_redirects=False).headers


@pytest.mark.parametrize(
    ("method", "path", "expected_path"),
    [
        ("GET", "/?search=S%C3%B8%26n&page=2", "/?search=S%C3%B8%26n&page=2"),
        ("POST", "/status/holds/1", "/status?hold=1"),
    ],
)
def test_login_returns_to_requested_page(admin, method, path, expected_path):
    headers = {"Referer": f"{admin.url}/status?hold=1"}
    form = requests.request(method, admin.url + path, headers=headers).text
    return_path = html.unescape(re.search(r'name="to" value="([^"]*)"', form)[1])
    fields = {"name": "admin", "password": PASSWORD, "to": return_path}
    response = requests.post(f"{admin.url}/login", fields, allow_redirects=False)
    assert response.headers["Location"] == expected_path


@pytest.mark.parametrize(
    "path", ["", "//a.test", "/\\a.test", "/\t/a.test", "https://a.test", "/a\n", "/logout"]
)
def test_validate_local_path_rejects_other_targets(path):
    assert validate_local_path(path) is None
