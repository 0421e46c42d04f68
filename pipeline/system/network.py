"""Finds this machine's network addresses and interfaces."""

import socket
from collections.abc import Iterable
from contextlib import ExitStack, suppress

import psutil

_DISCARD_PORT = 9


def address_towards(hosts: Iterable[str]) -> tuple[str, str]:
    """Returns the local address to listen on for these hosts, and the name by which they can reach that address.

    If no host has a route other than loopback, the address is "", which listens on every interface, and the name is
    this machine's host name.
    """
    for host in hosts:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
            udp_socket.connect((host, _DISCARD_PORT))  # sends nothing, but picks the interface
            address = udp_socket.getsockname()[0]
            if not address.startswith("127."):
                return address, address
    return "", socket.gethostname()  # only ssh or Slurm knows the hosts by these names, so listen everywhere


def free_ports(address: str, count: int) -> list[int]:
    """Returns this many different ports that nothing listens on at this address."""
    with ExitStack() as listeners:
        return [listeners.enter_context(socket.create_server((address, 0))).getsockname()[1] for _ in range(count)]


def interface_with(address: str) -> str | None:
    """Returns the name of the network interface that has this address, or None."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None
