"""Authenticated HTTP requests to a peer."""

from functools import partial
from typing import Any

import requests

from dicom_listener.client.http_session import create_http_session
from dicom_listener.client.oauth import get_token_provider
from dicom_listener.config import PeerConfig


class PeerSession:
    """An HTTP session with the credentials of `peer`, that accepts `media_type`."""

    def __init__(self, peer: PeerConfig, media_type: str) -> None:
        self._peer = peer
        self._session = session = create_http_session(str(peer.url), peer.tls)
        session.headers["Accept"] = media_type
        if peer.token:
            session.headers["Authorization"] = f"Bearer {peer.token.get_secret_value()}"
        if peer.username:
            session.auth = peer.username, peer.password.get_secret_value() if peer.password else ""
        self._token_provider = (
            get_token_provider(peer.oauth, peer.tls, peer.timeout_seconds) if peer.oauth else None
        )

    def ensure_token(self) -> None:
        """Obtain an OAuth access token, if the peer needs one and none is cached."""
        if self._token_provider:
            self._token_provider.get_token()

    def send_request(self, method: str, resource: str, **options: Any) -> requests.Response:
        """Request the path `resource` under the peer's URL, or that URL if `resource` is empty."""
        send_request = partial(
            self._session.request,
            method,
            "/".join(filter(None, (str(self._peer.url).rstrip("/"), resource))),
            timeout=self._peer.timeout_seconds,
            allow_redirects=False,  # it could send patient data and credentials to another host
            **options,
        )
        if self._token_provider:
            return self._token_provider.send_authorised(self._session, send_request)
        return send_request()

    def close(self) -> None:
        """Release the session's connections."""
        self._session.close()
