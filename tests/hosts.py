"""Three hosts and a Slurm cluster on one machine, in network namespaces that reach nothing but each other."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

ADDRESSES = {"login": "10.77.0.1", "hostA": "10.77.0.2", "hostB": "10.77.0.3"}
OPEN_MPI = next(map(str, Path("/usr/lib").glob("*/libmpi.so.40")), None)

# Stands in for ssh: a fresh environment, and the host's own network, name and /dev/shm.
# A test may leave a script in {folder}/HOST.rc, to run there first.
_SSH = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done; host=$1; shift
exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME="$HOME" ip netns exec "{prefix}$host" unshare --uts --ipc sh -c '
  hostname "$0"; mount -t tmpfs tmpfs /dev/shm; mount --bind {folder}/hosts /etc/hosts
  [ -e {folder}/"$0".rc ] && . {folder}/"$0".rc
  exec sh -c "$1"' "$host" "$*"
"""

_SLURM = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={folder}/munge.socket
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
TmpFS={folder}/tmp-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
NodeName=hostA CPUs=2 RealMemory=4000
NodeName=hostB CPUs=2 RealMemory=4000 Gres=gpu:l4:2
PartitionName=all Nodes=ALL Default=YES State=UP
PartitionName=plain Nodes=hostA State=UP
"""


def need(condition, what):
    """A developer's machine may lack things. CI must have them."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _ip(words):
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True).stdout


class Network:
    def __init__(self, folder):
        self.folder, self.prefix = folder, f"pipeline-{secrets.token_hex(4)}-"
        self.ssh = folder / "ssh"
        self.ssh.write_text(_SSH.format(folder=folder, prefix=self.prefix))
        self.ssh.chmod(0o755)
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        self.env = {}

    def on(self, host, *words, **env):
        """The command line that runs `words` on a host, in this folder and with this environment."""
        carried = {name: os.environ[name] for name in _CARRIED if name in os.environ} | self.env | env
        words = ["env", "-C", Path.cwd(), *map("=".join, carried.items()), *words]
        return [str(self.ssh), host, "exec " + shlex.join(map(str, words))]

    def pipeline(self, host, *words, under=(), **env):
        return self.on(host, *under, sys.executable, "-m", "pipeline", *words, **env)

    def output(self, *words):
        return subprocess.run(self.on("login", *words), capture_output=True, text=True, timeout=60).stdout

    def processes(self, *hosts):
        found = []
        for pid in (pid for host in hosts or ADDRESSES for pid in _ip(f"netns pids {self.prefix}{host}").split()):
            with suppress(psutil.Error):
                found.append(psutil.Process(int(pid)))
        return list(filter(alive, found))

    def pythons(self):
        """What our runs have going, as against the cluster's own daemons."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found += [process] * any("pipeline" in word for word in process.cmdline()[1:] if "/" not in word)
        return found

    @contextmanager
    def changed(self, host, script):
        (file := self.folder / f"{host}.rc").write_text(script)
        try:
            yield
        finally:
            file.unlink()

    def clear(self, *hosts):
        for process in self.processes(*hosts):
            with suppress(psutil.Error):
                process.kill()

    def _remove(self, host):
        self.clear(host)
        _ip(f"netns del {self.prefix}{host}")


_CARRIED = (
    "PATH",
    "PYTHONPATH",
    "XDG_CACHE_HOME",
    "NUMBA_CACHE_DIR",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "OMP_NUM_THREADS",
)


@contextmanager
def network():
    need(os.geteuid() == 0 and shutil.which("ip"), "root and iproute2, to make network namespaces")
    with tempfile.TemporaryDirectory(prefix="hosts-") as name, ExitStack() as undo:  # short, for Slurm's sockets
        (folder := Path(name)).chmod(0o755)
        made = Network(folder)
        login = f"-n {made.prefix}login"
        for host, address in ADDRESSES.items():
            added = subprocess.run(["ip", "netns", "add", made.prefix + host], capture_output=True, text=True)
            need(added.returncode == 0, f"network namespaces: {added.stderr.strip()}")
            undo.callback(made._remove, host)
            inside = f"-n {made.prefix}{host}"
            if host == "login":
                _ip(f"{login} link add eth0 type bridge")
            else:
                _ip(f"{login} link add {host} type veth peer name eth0 netns {made.prefix}{host}")
                _ip(f"{login} link set {host} master eth0 up")
            for words in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                _ip(f"{inside} {words}")
        wait_for(lambda: all("state UP" in _ip(f"-n {made.prefix}{host} link show eth0") for host in ADDRESSES))
        yield made


@contextmanager
def slurm():
    """Its daemons end with the namespaces."""
    programs = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
    need(all(map(shutil.which, programs)), "Debian's slurmctld, slurmd, slurm-client and munge")
    with network() as cluster, ExitStack() as files:
        folder = cluster.folder
        cluster.env["SLURM_CONF"] = str(folder / "slurm.conf")
        (folder / "slurm.conf").write_text(_SLURM.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n")
        (folder / "gres.conf").write_text("NodeName=hostB Name=gpu Type=l4 File=/dev/null,/dev/zero\n")
        (folder / "state").mkdir()
        subprocess.run(["mungekey", "--create", "--keyfile", folder / "munge.key"], check=True)
        log, daemons = files.enter_context((folder / "daemons.log").open("w")), []

        def start(host, *words):
            daemons.append(subprocess.Popen(cluster.on(host, *words), stdout=log, stderr=log, stdin=subprocess.DEVNULL))

        own = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("login", "munged", "--foreground", *(f"--{name}={folder}/munge.{end}" for name, end in own.items()))
        wait_for((folder / "munge.socket").exists)
        start("login", "slurmctld", "-D", "-c")
        for node in ("hostA", "hostB"):
            (folder / f"tmp-{node}").mkdir()
            start(node, "slurmd", "-D", "-N", node)

        def idle():
            assert all(daemon.poll() is None for daemon in daemons), (folder / "daemons.log").read_text()
            return cluster.output("sinfo", "-h", "-p", "all", "-o", "%D %T").strip() == "2 idle"

        try:
            wait_for(idle)
            yield cluster
        finally:
            for daemon in daemons:
                daemon.kill()
                daemon.wait()
