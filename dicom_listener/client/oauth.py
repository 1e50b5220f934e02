"""Access tokens from the OAuth 2.0 client credentials grant (RFC 6749 4.4), for any HTTP peer."""

import math
import re
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import quote_plus

import requests

from dicom_listener.client.http_session import create_http_session, get_root_cause
from dicom_listener.config import ClientTlsConfig, OAuthConfig
from dicom_listener.errors import PeerError

_EXPIRY_MARGIN_SECONDS = 30
_TOKEN_PATTERN = re.compile(r"[!-~]+")
# RFC 6749 5.2. Other text in a response is never quoted, because it may repeat the secret.
_ERROR_CODES = (
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
)


class TokenProvider:
    """Caches one client's access token. It is thread-safe, and raises PeerError on failure."""

    def __init__(
        self, config: OAuthConfig, default_tls: ClientTlsConfig | None, timeout_seconds: float
    ) -> None:
        self._config = config
        self._tls = config.tls or default_tls
        self._timeout_seconds = timeout_seconds
        self._token = ""
        self._renewal_time = -math.inf
        self._lock = threading.Lock()

    def get_token(self, rejected_token: str | None = None) -> str:
        """Return the cached token, or a new one if it is about to expire or is `rejected_token`."""
        with self._lock:
            request_time = time.monotonic()
            if request_time >= self._renewal_time or self._token == rejected_token:
                self._token, lifetime_seconds = self._request_token()
                margin_seconds = min(_EXPIRY_MARGIN_SECONDS, lifetime_seconds / 2)
                self._renewal_time = request_time + lifetime_seconds - margin_seconds
            return self._token

    def send_authorised(
        self, session: requests.Session, send_request: Callable[[], requests.Response]
    ) -> requests.Response:
        """Set the token on `session` and call `send_request`; after HTTP 401, once more."""
        token = self.get_token()
        session.headers["Authorization"] = f"Bearer {token}"
        response = send_request()
        if response.status_code != HTTPStatus.UNAUTHORIZED:
            return response
        response.close()
        session.headers["Authorization"] = f"Bearer {self.get_token(rejected_token=token)}"
        return send_request()

    def _request_token(self) -> tuple[str, float]:
        """Return a new token and its lifetime in seconds, which is infinite if none is stated."""
        endpoint = f"the token endpoint {self._config.token_url}"
        try:
            response = self._post_credentials()
        except OSError as error:
            raise PeerError(f"{endpoint} cannot be reached: {get_root_cause(error)}") from None
        if response.status_code != HTTPStatus.OK:
            code = next((f" ({code})" for code in _ERROR_CODES if code in response.text), "")
            hint = "; check token_url, client_id, client_secret and scope"
            raise PeerError(
                f"{endpoint} returned HTTP {response.status_code}{code}"
                + (hint if response.status_code < HTTPStatus.INTERNAL_SERVER_ERROR else "")
            )
        try:
            body = response.json()
            token, token_type = body["access_token"], body.get("token_type", "Bearer")
            if token_type.lower() == "bearer" and _TOKEN_PATTERN.fullmatch(token):
                return token, float(body.get("expires_in") or math.inf)
        except ValueError, TypeError, KeyError, AttributeError:
            pass
        raise PeerError(f"{endpoint} did not return a bearer token; check token_url")

    def _post_credentials(self) -> requests.Response:
        """Authenticate by HTTP Basic or, if the server refuses that, in the request body."""
        config, url = self._config, str(self._config.token_url)
        secret = config.client_secret.get_secret_value()
        form = {
            "grant_type": "client_credentials",
            "scope": config.scope,
            "audience": config.audience,
        }
        with create_http_session(url, self._tls) as session:
            session.headers["Accept"] = "application/json"
            response = session.post(
                url,
                form,
                auth=(quote_plus(config.client_id), quote_plus(secret)),  # RFC 6749 2.3.1
                timeout=self._timeout_seconds,
                allow_redirects=False,
            )
            if response.status_code not in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED):
                return response
            form |= {"client_id": config.client_id, "client_secret": secret}
            return session.post(url, form, timeout=self._timeout_seconds, allow_redirects=False)


_providers: dict[tuple[str, str], TokenProvider] = {}


def get_token_provider(
    config: OAuthConfig, default_tls: ClientTlsConfig | None, timeout_seconds: float
) -> TokenProvider:
    """Return the process's provider for these settings, so that a token outlives a session."""
    key = repr((config, default_tls, timeout_seconds)), config.client_secret.get_secret_value()
    return _providers.setdefault(key, TokenProvider(config, default_tls, timeout_seconds))
