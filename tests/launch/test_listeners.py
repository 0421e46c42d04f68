"""A run on one machine takes no connection from another. It runs in a network namespace of its own."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import command
from tests.hosts import need

NETWORK = (
    "ip link set lo up && ip link add near type veth peer name far && ip address add 10.9.9.1/24 dev near && "
    'ip link set near up && ip link set far up && exec "$@"'
)
SCRIPT = """
import json, socket, sys, psutil, pipeline

def takes(address, port):
    with socket.socket() as client:
        return client.connect_ex((address, port)) == 0

control = socket.create_server(("0.0.0.0", 0))
with pipeline.load(sys.argv[1:]) as engine:
    found = (each for child in psutil.Process().children(recursive=True) for each in child.net_connections("tcp4"))
    ports = [each.laddr.port for each in found if each.status == "LISTEN" and each.laddr.ip == "0.0.0.0"]
    print(json.dumps([takes("10.9.9.1", port) for port in (control.getsockname()[1], *ports)]))
    engine.generate(["a"], max_new_tokens=2)
"""


@pytest.mark.slow
def test_open_mpis_launcher_cannot_be_reached_from_outside(llama):
    need(shutil.which("mpirun.openmpi") and shutil.which("ip"), "Open MPI and iproute2")
    need(subprocess.run(["unshare", "--net", "true"]).returncode == 0, "root, for a network namespace")
    isolated = ["unshare", "--net", "sh", "-c", NETWORK, "sh", sys.executable, "-c", SCRIPT]
    env = os.environ | {"MPI4PY_LIBMPI": "libmpi.so.40"}
    outcome = command(llama.override, "parallel=tp2", executable=isolated, env=env)
    assert json.loads(outcome.out) == [True, False]
