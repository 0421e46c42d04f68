"""For an export's script: starts the gateway, and then becomes the mpirun command that follows `--`."""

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
from pipeline.serve.ports import ReservedPorts, take_api_key
from pipeline.serve.triton.gateway import Gateway
from pipeline.system.processes import wait_for_parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--grpc-port", type=int, required=True)
    parser.add_argument("--allowed-host", action="append", default=[])
    parser.add_argument("--allow-unauthenticated", action="store_true")
    parser.add_argument("--sockets", type=Path, required=True, help="Triton's private folder, removed at the end")
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()
    settings = ServeSettings(
        name="triton",
        host=given.host,
        port=given.port,
        grpc_port=given.grpc_port,
        allowed_hosts=tuple(given.allowed_host),
        allow_unauthenticated=given.allow_unauthenticated,
    )
    try:
        key = take_api_key()
        if key and not find_spec("grpc"):
            raise Refused("Checking an API key needs grpcio. Install it with `pip install grpcio` (the triton extra).")
        ports = ReservedPorts(settings, key)
    except Refused as refusal:
        given.sockets.rmdir()
        print(refusal, file=sys.stderr)
        sys.exit(2)
    ports.close()

    # mpirun keeps this process's id, so signals and the exit code are its own.
    mpirun = os.getpid()
    if os.fork():
        os.execvp(given.command[0], given.command)
    for ending in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group, they would cut off the last answers
        signal.signal(ending, signal.SIG_IGN)
    try:
        asyncio.run(_serve(Gateway(settings, key, given.sockets), ports, mpirun))
    finally:
        shutil.rmtree(given.sockets)


async def _serve(gateway: Gateway, ports: ReservedPorts, mpirun: int) -> None:
    try:
        await gateway.start(ports.host, ports.numbers)
        await asyncio.to_thread(wait_for_parent, mpirun)
    finally:
        await gateway.close()


if __name__ == "__main__":
    main()
