"""HTTP sessions that use the TLS settings of a peer."""

from typing import Any

import requests
from requests.adapters import HTTPAdapter

from dicom_listener.config import ClientTlsConfig


class _TlsAdapter(HTTPAdapter):
    """Verifies servers with the SSL context that DIMSE uses, and not with urllib3's strict one."""

    def __init__(self, tls: ClientTlsConfig) -> None:
        self._tls = tls
        super().__init__()

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, ssl_context=self._tls.create_ssl_context(), **kwargs)


def create_http_session(url: str, tls: ClientTlsConfig | None) -> requests.Session:
    """Return a session for `url` that takes no proxy or credentials from the environment."""
    session = requests.Session()
    session.trust_env = False
    if url.startswith("https:"):
        session.mount("https://", _TlsAdapter(tls or ClientTlsConfig()))
    if tls and tls.trusted:
        session.verify = str(tls.trusted)  # otherwise requests also trusts the CAs of certifi
    return session


def get_root_cause(error: BaseException) -> BaseException:
    """Return the innermost exception. Outer ones quote the URL, which may hold patient data."""
    return get_root_cause(error.__context__) if error.__context__ else error
