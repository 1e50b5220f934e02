"""Sending syslog messages over TLS (RFC 5424 and RFC 5425), as IHE ITI-20 specifies."""

import os
import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress

from plugin.core.errors import ApplicationError
from plugin.core.interface_settings import AtnaConfig
from plugin.database.tables import get_utc_now

_PRIORITY = 85  # facility 10 (security), severity 5 (notice)
_REFUSAL_WAIT_SECONDS = 0.5


class SyslogError(ApplicationError):
    """The repository may not have received the messages."""


def send_messages(config: AtnaConfig, messages: Iterable[bytes]) -> None:
    """Send `messages` on one connection, or raise SyslogError.

    Syslog has no acknowledgement, and a server may refuse a client after the handshake. So the
    messages count as received only if the server keeps the connection open, and then answers the
    TLS close_notify that follows them with an orderly close.
    """
    try:
        with (
            socket.create_connection((config.host, config.port), config.timeout_seconds) as raw,
            config.tls.create_ssl_context().wrap_socket(raw, server_hostname=config.host) as stream,
        ):
            _write_frames(stream, config, messages)
            stream.settimeout(config.timeout_seconds)
            _close_connection(stream)
    except OSError as error:
        raise SyslogError(f"{config.address} cannot be reached: {error}") from error


def _write_frames(stream: ssl.SSLSocket, config: AtnaConfig, messages: Iterable[bytes]) -> None:
    """Write the frames, and raise SyslogError if the server closes the connection meanwhile."""
    with suppress(ConnectionError, ssl.SSLError):
        for message in messages:
            stream.sendall(_build_frame(message))
        stream.settimeout(_REFUSAL_WAIT_SECONDS)
        try:
            stream.recv(1)
        except TimeoutError:
            return
    raise SyslogError(
        f"{config.address} closed the connection; check that it trusts Antrum's client certificate"
    )


def _close_connection(stream: ssl.SSLSocket) -> None:
    """Send close_notify and wait for the server to close. A reset means that data was unread."""
    with suppress(ssl.SSLEOFError):  # rsyslog closes without a close_notify of its own
        stream.unwrap()


def _build_frame(message: bytes) -> bytes:
    timestamp = get_utc_now().isoformat(timespec="milliseconds")
    header = f"<{_PRIORITY}>1 {timestamp} {socket.gethostname()} antrum {os.getpid()} IHE+RFC-3881"
    content = header.encode("ascii", "replace") + b" - " + message
    return b"%d %b" % (len(content), content)
