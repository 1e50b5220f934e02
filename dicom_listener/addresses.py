"""Matching a peer's address with the networks that may connect."""

from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address


def is_in_networks(address: str, networks: Iterable[IPv4Network | IPv6Network]) -> bool:
    """Return whether `address` is in one of `networks`. An IPv4-mapped address counts as IPv4."""
    peer_ip = ip_address(address)
    if isinstance(peer_ip, IPv6Address):
        peer_ip = peer_ip.ipv4_mapped or peer_ip
    return any(peer_ip in network for network in networks)
