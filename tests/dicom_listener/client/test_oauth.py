import base64
import time
import traceback
from urllib.parse import parse_qs

import pytest
from pydantic import ValidationError

from dicom_listener.client.dicomweb import DicomWebClient
from dicom_listener.config import PeerConfig
from dicom_listener.errors import PeerError
from testkit.http_server import run_http_server

SECRET = "s3cr:t+"
OAUTH = {"client_id": "antrum", "client_secret": SECRET, "scope": "dicom"}


class ProtectedServer:
    """A token endpoint, and a DICOMweb service that accepts only the latest token."""

    def __init__(self):
        self.token_count = self.unauthorised_count = 0
        self.valid_token = self.token_response = None
        self.accepts_basic = self.accepts_tokens = True
        self.lifetime_seconds = 3600

    def respond(self, request):
        authorization = request.headers["Authorization"]
        if request.path != "/token":
            if self.accepts_tokens and authorization == f"Bearer {self.valid_token}":
                return 200, []
            self.unauthorised_count += 1
            return 401, {}
        if self.token_response:
            return self.token_response
        form = parse_qs(request.body.decode())
        expected_form = {"grant_type": ["client_credentials"], "scope": ["dicom"]}
        expected_authorization = f"Basic {base64.b64encode(b'antrum:s3cr%3At%2B').decode()}"
        if not self.accepts_basic:
            expected_form |= {"client_id": ["antrum"], "client_secret": [SECRET]}
            expected_authorization = None
        if (form, authorization) != (expected_form, expected_authorization):
            return 401, {"error": "invalid_client"}
        self.token_count += 1
        self.valid_token = f"token{self.token_count}"
        return 200, {"access_token": self.valid_token, "expires_in": self.lifetime_seconds}

    def send_query(self):
        DicomWebClient(self.peer).check_connection()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("dicom_listener.client.oauth._providers", {})
    server = ProtectedServer()
    with run_http_server(server.respond) as url:
        server.peer = PeerConfig(url=url, oauth=OAUTH | {"token_url": f"{url}/token"})
        yield server


@pytest.mark.parametrize("accepts_basic", [True, False])
def test_token_is_reused_across_clients(server, accepts_basic):
    server.accepts_basic = accepts_basic
    server.send_query()
    server.send_query()
    assert (server.token_count, server.unauthorised_count) == (1, 0)


def test_token_is_renewed_before_it_expires(server):
    server.lifetime_seconds = "0.1"
    server.send_query()
    time.sleep(0.06)
    server.send_query()
    assert (server.token_count, server.unauthorised_count) == (2, 0)


def test_revoked_token_is_renewed(server):
    server.send_query()
    server.valid_token = None
    server.send_query()
    assert (server.token_count, server.unauthorised_count) == (2, 1)


def test_request_is_repeated_only_once(server):
    server.accepts_tokens = False
    with pytest.raises(PeerError, match="HTTP 401; check the scope"):
        server.send_query()
    assert server.unauthorised_count == 2


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, {"error": "invalid_client", "error_description": SECRET}), "invalid_client"),
        ((200, {"access_token": f"{SECRET}\n"}), "did not return a bearer token"),
        ((200, SECRET.encode()), "did not return a bearer token"),
        ((307, {}, ("Location", "/other")), "HTTP 307"),
    ],
)
def test_token_error_omits_secret(server, response, message):
    server.token_response = response
    with pytest.raises(PeerError, match=message) as raised:
        server.send_query()
    assert SECRET not in "".join(traceback.format_exception(raised.value)) + repr(server.peer)


def test_oauth_excludes_static_token(server):
    with pytest.raises(ValidationError, match="cannot be combined"):
        PeerConfig(url=server.peer.url, oauth=server.peer.oauth, token="static")
