"""Keeps other machines away from a child that listens on every address and has no option to do otherwise."""

import ctypes
import os
import socket
from contextlib import suppress

import psutil

_PIDFD_GETFD = 438  # the system call's number on every architecture. Python has no wrapper for it


def confine_to_loopback(pid: int, except_port: int | None = None) -> None:
    """Binds a process's listening sockets, except that of one port, to the loopback interface. Connections stay.

    Does nothing without Linux 5.7 and the right to trace a child. Docker withholds that right, but isolates the
    network itself.
    """
    with suppress(OSError, psutil.Error):
        for connection in psutil.Process(pid).net_connections("tcp"):
            is_listener = connection.status == psutil.CONN_LISTEN
            if is_listener and connection.laddr[0] in ("0.0.0.0", "::") and connection.laddr[1] != except_port:
                with _duplicate_socket(pid, connection.fd) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def _duplicate_socket(pid: int, descriptor: int) -> socket.socket:
    """Returns a duplicate of another process's socket. Raises OSError if the kernel refuses."""
    pidfd = os.pidfd_open(pid)
    try:
        duplicate = ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, pidfd, descriptor, 0)
    finally:
        os.close(pidfd)
    if duplicate < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return socket.socket(fileno=duplicate)
