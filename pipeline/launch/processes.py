"""Starts a replica's launcher process, and makes sure that the launcher and all its ranks end."""

import os
import re
import socket
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from pipeline.launch import external_launcher
from pipeline.launch.link import KEY_VARIABLE, Rendezvous
from pipeline.spec.launch import Launch
from pipeline.spec.plan import Plan
from pipeline.store.records import RunFolder

_LAUNCHER_EXIT_TIMEOUT_S = 5.0  # the time that a launcher has to end its ranks on other hosts
# The variables that ssh and mpiexec themselves need.
_LAUNCHER_VARIABLES = re.compile(r"HOME|USER|LOGNAME|LANG|TMPDIR|SSH_AUTH_SOCK|(LC|KRB5|HYDRA|OMPI|PRTE|PMIX|I_MPI)\w+")
_SHARED_MEMORY_FILE = re.compile(r"/dev/shm/(?:mpich_|vader_|sm_segment|nccl-)\S+$", re.M)


class MachineId(NamedTuple):
    """Identifies a machine and PID namespace. Two processes have the same one only if a pid means the same to both."""

    hostname: str
    boot_id: str
    pid_namespace: str


def current_machine() -> MachineId:
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    pid_namespace = str(Path("/proc/self/ns/pid").readlink())
    return MachineId(socket.gethostname(), boot_id, pid_namespace)


def launcher_env(launch: Launch) -> dict[str, str]:
    """Returns the launcher's whole environment. The user's variables override the plan's, except for PYTHONPATH.

    An external launcher's variables are left out. With `launch.forwarded`, so are all the user's variables but those
    and the ones that ssh and mpiexec need.
    """
    user_env = external_launcher.without_launcher_variables(os.environ)
    if launch.forwarded:  # other variables, such as a token for the hub, must not cross the network
        user_env = {
            name: value
            for name, value in user_env.items()
            if name in launch.forwarded or _LAUNCHER_VARIABLES.fullmatch(name)
        }

    env = launch.env | user_env
    if "PYTHONPATH" in launch.env:
        env["PYTHONPATH"] = launch.env["PYTHONPATH"]
    return env


def start_launcher(plan: Plan, folder: RunFolder, replica: int, rendezvous: Rendezvous) -> subprocess.Popen[bytes]:
    """Starts a replica's ranks, and returns the launcher's process, or rank 0's if that rank was already running."""
    launch = plan.launch
    if launch.inherited:
        rank_zero = external_launcher.take_rank_zero()
        external_launcher.send_rendezvous(rank_zero, str(folder.path), rendezvous.address, rendezvous.key)
        return rank_zero

    env = launcher_env(launch)
    log_dir = folder.rank_logs(plan, replica)
    log_dir.mkdir(exist_ok=True)
    with (log_dir / "launcher.log").open("ab") as log:
        return subprocess.Popen(
            (*launch.command, str(folder.path), rendezvous.address, str(replica)),
            env=env | {KEY_VARIABLE: rendezvous.key},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C reaches only the driver, which then ends the ranks
        )


def kill_launcher(launcher: subprocess.Popen[bytes], local_ranks: Iterable[psutil.Process]) -> None:
    """Kills the ranks on this machine, then the launcher and all that it started, and waits for the launcher.

    Ranks have process groups of their own, so each is killed by its pid.
    """
    descendants = []
    if launcher.poll() is None:
        with suppress(psutil.Error):
            descendants = psutil.Process(launcher.pid).children(recursive=True)

    _kill_all(local_ranks)
    launcher.terminate()
    with suppress(subprocess.TimeoutExpired):
        launcher.wait(_LAUNCHER_EXIT_TIMEOUT_S)

    _kill_all(descendants)
    launcher.kill()
    launcher.wait()


def _kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def shared_memory_files(pid: int) -> set[str]:
    """Returns the files in /dev/shm that MPI and NCCL would leave behind if this process were killed."""
    try:
        memory_maps = Path(f"/proc/{pid}/maps").read_text()
    except OSError:
        return set()
    return set(_SHARED_MEMORY_FILE.findall(memory_maps))


def oom_kill_count() -> int:
    """Returns how many processes the kernel's OOM killer has ended, in this container or else on this machine."""
    for path in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with suppress(OSError):
            if match := re.search(r"^oom_kill (\d+)", Path(path).read_text(), re.M):
                return int(match[1])
    return 0
