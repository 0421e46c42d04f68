"""Starts the gateway for an export's launch.sh, and then becomes the mpirun command that follows `--`."""

import argparse
import asyncio
import os
import shutil
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

from pipeline.config.schema import ServeSettings
from pipeline.errors import Refused
from pipeline.serve.auth import pop_api_key
from pipeline.serve.ports import ReservedPorts
from pipeline.serve.triton.gateway import Gateway
from pipeline.system.processes import wait_for_parent

_EXIT_REFUSED = 2


def main() -> None:
    """Checks the key and the ports, then forks. The parent becomes mpirun, and the child runs the gateway."""
    args = _parse_args()
    settings = ServeSettings(
        name="triton",
        host=args.host,
        port=args.port,
        grpc_port=args.grpc_port,
        allowed_hosts=tuple(args.allowed_host),
        allow_unauthenticated=args.allow_unauthenticated,
    )
    try:
        api_key = pop_api_key()
        if api_key and not find_spec("grpc"):
            raise Refused("Checking an API key needs grpcio. Install it with `pip install grpcio` (the triton extra).")
        ports = ReservedPorts(settings, api_key)
    except Refused as refusal:
        args.sockets.rmdir()
        print(refusal, file=sys.stderr)
        sys.exit(_EXIT_REFUSED)
    ports.close()

    # mpirun keeps this process's id, so it gets the script's signals and gives the script's exit code.
    mpirun_pid = os.getpid()
    is_parent = os.fork() != 0
    if is_parent:
        os.execvp(args.command[0], args.command)

    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group, they would cut off the last responses
        signal.signal(number, signal.SIG_IGN)
    try:
        asyncio.run(_run_gateway(Gateway(settings, api_key, args.sockets), ports, mpirun_pid))
    finally:
        shutil.rmtree(args.sockets)


def _parse_args() -> argparse.Namespace:
    """Returns the command line's arguments. Stored exports pass these flags, so they must not change."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--grpc-port", type=int, required=True)
    parser.add_argument("--allowed-host", action="append", default=[])
    parser.add_argument("--allow-unauthenticated", action="store_true")
    parser.add_argument("--sockets", type=Path, required=True, help="Triton's private folder, removed at the end")
    parser.add_argument("command", nargs="+")
    return parser.parse_args()


async def _run_gateway(gateway: Gateway, ports: ReservedPorts, mpirun_pid: int) -> None:
    """Runs the gateway until mpirun exits."""
    try:
        await gateway.start(ports.host, ports.numbers)
        await asyncio.to_thread(wait_for_parent, mpirun_pid)
    finally:
        await gateway.close()


if __name__ == "__main__":
    main()
