"""Authentication, authorisation and request limits, over HTTP."""

import http.client
import re
import socket
from types import SimpleNamespace

import pytest
import requests
from fastapi.routing import iter_route_contexts
from sqlalchemy import select, update

from plugin.core.errors import ApplicationError
from plugin.database.tables import User, UserSession, get_utc_now
from plugin.web.app import create_app
from testkit.console import ConsoleClient
from testkit.harness import PASSWORD, ServiceHarness

PUBLIC_PATHS = {"/healthz", "/readyz", "/login", "/logout", "/static", "/openapi.json"}
PUBLIC_PATHS |= {"/login/oidc", "/login/oidc/callback"}
TOKEN_PREFIXES = ("/api/", "/dicom-web/", "/metrics")


@pytest.fixture
def harness(tmp_path):
    with ServiceHarness(tmp_path, None, listener={"timeout_seconds": 1}).run() as harness:
        yield harness


def list_protected_routes(harness):
    """Return (method, path) for every route of the application that is not in PUBLIC_PATHS."""
    app = create_app(SimpleNamespace(installation=harness.installation))
    return [
        (method, re.sub(r"\{[^}]+\}", "1", route.path))
        for route in iter_route_contexts(app.routes)
        if route.path not in PUBLIC_PATHS
        for method in route.methods or ["GET"]  # a mount has no methods
    ]


def log_in(harness, name="reviewer", password=PASSWORD, **options):
    fields = {"name": name, "password": password, "to": options.pop("to", "/")}
    return requests.post(f"{harness.url}/login", fields, allow_redirects=False, **options)


def test_protected_routes_reject_missing_or_wrong_type_of_credentials(harness):
    token = harness.create_token("--label")
    user = ConsoleClient(harness, "admin", "--role", "admin")
    routes = list_protected_routes(harness)
    assert {("GET", "/"), ("GET", "/metrics"), ("PUT", "/api/frames/1/label")} <= set(routes)
    for method, path in routes:
        assert requests.request(method, harness.url + path).status_code == 401, path
        if path.startswith(TOKEN_PREFIXES):
            assert user.http.request(method, harness.url + path).status_code == 401, path
        else:
            response = requests.request(method, harness.url + path, headers=token)
            assert response.status_code == 401, path


def test_post_requires_csrf_token_same_origin_and_role(harness):
    user, other = ConsoleClient(harness, "admin", "--role", "admin"), ConsoleClient(harness)
    post_paths = [
        path
        for method, path in list_protected_routes(harness)
        if method == "POST" and not path.startswith(TOKEN_PREFIXES)
    ]
    assert len(post_paths) >= 5
    for path in post_paths:
        assert user.post(path, csrf=other.csrf).status_code == 403
        assert user.post(path, csrf="é").status_code == 403
    for headers in ({"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}):
        assert log_in(harness, headers=headers).status_code == 403
    assert other.post("/status/retry", destination="PACS").status_code == 403
    assert other.post("/status/holds/1", keep="first").status_code == 403


def test_login_requires_added_user_whose_password_is_hashed(harness):
    assert log_in(harness, "admin", "admin").status_code == 401
    with pytest.raises(ApplicationError, match="12 to"):
        harness.run_command("user", "add", "short", input="secret\n")
    harness.add_user()
    with pytest.raises(ApplicationError, match="already a user"):
        harness.create_token(name="Reviewer")
    with harness.database.begin_read() as session:
        assert session.scalars(select(User.password_hash)).one().startswith("$argon2id$")
    response = log_in(harness, " Reviewer", to="//elsewhere.example")
    assert response.headers["Location"] == "/"
    assert "HttpOnly" in response.headers["Set-Cookie"]


def test_login_limits_attempts_until_password_is_reset(harness):
    harness.add_user()
    assert [log_in(harness, password="wrong").status_code for _ in range(6)] == [401] * 5 + [429]
    assert log_in(harness).status_code == 429
    harness.run_command("user", "password", "reviewer", input=f"{PASSWORD}\n")
    assert log_in(harness).status_code == 303
    assert [log_in(harness, f"name{index}").status_code for index in range(21)][-2:] == [401, 429]
    assert "name0" not in harness.run_command("audit", "export")


def test_session_ends_on_logout_disabling_or_expiry(harness):
    logged_out, disabled, expiring = (
        ConsoleClient(harness, name) for name in ("one", "two", "three")
    )
    cookies = logged_out.http.cookies.copy()
    logged_out.post("/logout")
    assert requests.get(harness.url, cookies=cookies).status_code == 401
    harness.run_command("user", "disable", "two")
    assert (disabled.get("/").status_code, log_in(harness, "two").status_code) == (401, 401)
    assert expiring.get("/").status_code == 200
    with harness.database.begin_write() as session:
        session.execute(update(UserSession).values(expires_at=get_utc_now()))
    assert expiring.get("/").status_code == 401


def test_server_rejects_oversized_or_stalled_request(harness):
    address = "127.0.0.1", int(harness.url.rsplit(":", 1)[1])
    request_head = (
        "POST /login HTTP/1.1\r\nHost: a\r\nContent-Type: application/x-www-form-urlencoded\r\n"
    )
    chunk = f"{2**19:x}\r\n{'a=1&' + 'b' * (2**19 - 4)}\r\n"
    for request_tail, expected_status in (
        (f"Content-Length: {2**40}\r\n\r\n", 413),
        (f"Transfer-Encoding: chunked\r\n\r\n{chunk * 2}1\r\n&\r\n", 413),
        ("Content-Length: 9\r\n\r\nname", 408),
    ):
        with socket.create_connection(address, 10) as connection:
            connection.sendall((request_head + request_tail).encode())
            response = http.client.HTTPResponse(connection)
            response.begin()
            assert response.status == expected_status
