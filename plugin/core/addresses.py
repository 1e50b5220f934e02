"""Classifying network addresses, and listening on them."""

import socket
from ipaddress import ip_address

from plugin.core.errors import ApplicationError


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address or `localhost`."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def get_address_family(host: str) -> socket.AddressFamily:
    """Return AF_INET6 if `host` is an IPv6 address, and otherwise AF_INET."""
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def create_server_socket(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`, or raise ApplicationError."""
    try:
        return socket.create_server((host, port), family=get_address_family(host))
    except OSError as error:
        raise ApplicationError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
