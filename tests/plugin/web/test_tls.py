"""The web server with TLS."""

from contextlib import contextmanager

import pytest
import requests

from testkit import certificates
from testkit.harness import PASSWORD, ServiceHarness


@pytest.fixture
def tls(tmp_path):
    return certificates.issue_certificates(tmp_path)


@contextmanager
def serve_https(directory, tls, keys=("certificate", "key")):
    with ServiceHarness(
        directory, None, web={"tls": {key: tls[key] for key in keys}}
    ).run() as harness:
        harness.add_user()
        yield harness.url.replace("http:", "https:")


def test_web_tls_serves_https_and_rejects_plain_http(tmp_path, tls):
    with serve_https(tmp_path, tls) as url:
        assert requests.get(f"{url}/healthz", verify=tls["trusted"], timeout=10).status_code == 200
        with pytest.raises(requests.ConnectionError):
            requests.get(f"{url.replace('https:', 'http:')}/healthz", timeout=10)


def test_login_cookie_is_secure_over_https(tmp_path, tls):
    fields = {"name": "reviewer", "password": PASSWORD}
    with serve_https(tmp_path, tls) as url:
        response = requests.post(
            f"{url}/login", fields, verify=tls["trusted"], allow_redirects=False, timeout=10
        )
    assert [cookie.secure for cookie in response.cookies] == [True]


def test_web_tls_trusted_requires_client_certificate_from_that_authority(tmp_path, tls):
    foreign = certificates.issue_certificates(tmp_path, "foreign")
    options = {"verify": tls["trusted"], "timeout": 10}
    with serve_https(tmp_path, tls, ("certificate", "key", "trusted")) as url:
        response = requests.get(f"{url}/healthz", cert=(tls["certificate"], tls["key"]), **options)
        assert response.status_code == 200
        for certificate in (None, (foreign["certificate"], foreign["key"])):
            with pytest.raises(requests.ConnectionError):
                requests.get(f"{url}/healthz", cert=certificate, **options)
