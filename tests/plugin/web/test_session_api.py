"""The API routes through which the MONAI Label server acts for a user."""

import pytest
import requests
from sqlalchemy import select

from plugin.auth.tokens import MONAI_LABEL_TOKEN_NAME
from plugin.core.http import SESSION_COOKIE, SESSION_HEADER
from plugin.database.tables import Lease, get_utc_now
from testkit.harness import PASSWORD, ServiceHarness


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with ServiceHarness(tmp_path_factory.mktemp("session"), None).run() as harness:
        yield harness


@pytest.fixture(scope="module")
def server_token(harness):
    return harness.create_token("--label", name=MONAI_LABEL_TOKEN_NAME)


def log_in(harness, headers, name, password=PASSWORD):
    login = {"name": name, "password": password, "address": "127.0.0.1"}
    return requests.post(f"{harness.url}/api/session", json=login, headers=headers)


def test_other_label_token_cannot_act_for_user(harness, server_token):
    harness.add_user("first")
    other_token = harness.create_token("--label")
    assert log_in(harness, other_token, "first").status_code == 403
    session = {SESSION_HEADER: log_in(harness, server_token, "first").json()["secret"]}
    url = f"{harness.url}/api/frames/next"
    assert requests.get(url, headers=other_token | session).status_code == 403
    assert requests.get(url, headers=server_token | session).status_code == 200


@pytest.mark.parametrize("secret", ["", "unknown"])
def test_invalid_session_does_not_fall_back_to_token(harness, server_token, secret):
    headers = server_token | {SESSION_HEADER: secret}
    assert requests.post(f"{harness.url}/api/training", headers=headers).status_code == 401


def test_failed_logins_lock_out_console_too(harness, server_token):
    harness.add_user("second")
    statuses = [log_in(harness, server_token, "second", "wrong").status_code for _ in range(6)]
    assert statuses == [401] * 5 + [429]
    login = {"name": "second", "password": PASSWORD}
    assert requests.post(f"{harness.url}/login", login).status_code == 429


def test_console_logout_releases_leases_and_keeps_skips(harness, server_token):
    harness.add_user("third")
    secret = log_in(harness, server_token, "third").json()["secret"]
    headers = server_token | {SESSION_HEADER: secret}
    csrf = requests.get(f"{harness.url}/api/session", headers=headers).json()["csrf"]
    with harness.database.begin_write() as session:
        session.add_all(
            Lease(image_id=image_id, holder=holder, skipped=skipped, expires_at=get_utc_now())
            for image_id, holder, skipped in (
                (1, "third", False),
                (2, "third", True),
                (3, "other", False),
            )
        )
    requests.post(f"{harness.url}/logout", {"csrf": csrf}, cookies={SESSION_COOKIE: secret})
    with harness.database.begin_read() as session:
        assert set(session.scalars(select(Lease.image_id))) == {2, 3}
