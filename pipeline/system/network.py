"""This machine's network addresses."""

import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil


def address_towards(hosts: Iterable[str]) -> tuple[str, str]:
    """Returns the address to listen on for these hosts, and the name by which they know it."""
    for host in hosts:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sounding:
            sounding.connect((host, 9))  # sends nothing, but picks the interface
            if not (address := sounding.getsockname()[0]).startswith("127."):
                return address, address
    return "", socket.gethostname()  # hosts that only ssh or Slurm knows by these names


def interface_with(address: str) -> str | None:
    """Returns the name of the interface that has this address."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return name
    return None
