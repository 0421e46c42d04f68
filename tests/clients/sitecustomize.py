"""Python imports this as a client starts. It keeps the client from looking up any host but this one."""

import sys


def _refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1", "localhost", None):
        print(f"A client looked up {arguments[0]}", file=sys.stderr)
        raise OSError("The tests allow only loopback.")


sys.addaudithook(_refuse_other_hosts)
