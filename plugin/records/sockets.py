"""Connecting to a record destination."""

import socket

from dicom_listener.config import ClientTlsConfig, PeerConfig
from dicom_listener.errors import PeerError


def open_socket(peer: PeerConfig) -> socket.socket:
    """Return a connection to `peer` after any TLS handshake, or raise PeerError."""
    host, port, tls = peer.host, peer.port, peer.tls
    if peer.url:
        host, port = (peer.url.host or "").strip("[]"), peer.url.port
        tls = (tls or ClientTlsConfig()) if peer.url.scheme == "https" else None
    try:
        connection = socket.create_connection((host, port or 0), peer.timeout_seconds)
        if tls:
            return tls.create_ssl_context().wrap_socket(connection, server_hostname=host)
    except (OSError, UnicodeError) as error:  # the latter for an invalid host name
        raise PeerError(f"{peer.address} cannot be reached: {error}") from error
    return connection
