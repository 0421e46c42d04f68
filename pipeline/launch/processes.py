"""The processes of a job: starting its launcher, and making sure that all of them end."""

import os
import re
import socket
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from pipeline.launch import head_start, outer
from pipeline.launch.link import KEY_VARIABLE, Rendezvous
from pipeline.launch.rank_plan import for_head_start
from pipeline.spec.launch import Launch
from pipeline.spec.plan import Plan
from pipeline.store.records import RunFolder

_TIDY_S = 5.0  # for a launcher to end its ranks on other hosts
_FOR_LAUNCHER = re.compile(r"HOME|USER|LOGNAME|LANG|TMPDIR|SSH_AUTH_SOCK|(LC|KRB5|HYDRA|OMPI|PRTE|PMIX|I_MPI)\w+")


def environment(launch: Launch) -> dict[str, str]:
    """The launcher's. The user's own MPI settings win over ours, but the import path must be the Plan's."""
    own = outer.without_launcher(os.environ)
    if launch.forwarded:  # a token for the hub, say, has no business on the network
        own = {name: value for name, value in own.items() if name in launch.forwarded or _FOR_LAUNCHER.fullmatch(name)}
    return launch.env | own | {name: value for name, value in launch.env.items() if name == "PYTHONPATH"}


def expect(plan: Plan) -> None:
    """Ends a rank that was started ahead to no purpose, and notes what the same command should start next time."""
    rebuilding = any(each.stages["build"].action == "build" for each in plan.builds)
    head_start.settle(for_head_start(plan), plan.launch.env, rebuilding=rebuilding)


def start(plan: Plan, folder: RunFolder, replica: int, rendezvous: Rendezvous) -> subprocess.Popen[bytes]:
    if (launch := plan.launch).inherited:
        return outer.send_rendezvous(str(folder.path), rendezvous.address, rendezvous.key)
    (logs := folder.rank_logs(plan, replica)).mkdir(exist_ok=True)
    with (logs / "launcher.log").open("ab") as log:
        if rank := head_start.take(for_head_start(plan), environment(launch)):
            return outer.invite(rank, str(folder.path), rendezvous.address, rendezvous.key)
        return subprocess.Popen(
            (*launch.command, str(folder.path), rendezvous.address, str(replica)),
            env=environment(launch) | {KEY_VARIABLE: rendezvous.key},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C reaches only the driver, which then ends the ranks
        )


def end(launcher: subprocess.Popen[bytes], ranks: Iterable[psutil.Process]) -> None:
    """`ranks` are those on this machine. They have process groups of their own, so each is ended by its id."""
    descendants = []
    if launcher.poll() is None:
        with suppress(psutil.Error):
            descendants = psutil.Process(launcher.pid).children(recursive=True)
    _kill(ranks)
    launcher.terminate()
    with suppress(subprocess.TimeoutExpired):
        launcher.wait(_TIDY_S)
    _kill(descendants)
    launcher.kill()
    launcher.wait()


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def machine() -> tuple[str, ...]:
    """The same in two processes only if a process id means the same to both."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname(), boot, str(Path("/proc/self/ns/pid").readlink())


def shared_memory(pid: int) -> set[str]:
    """The files that MPI and NCCL leave behind if this process does not shut them down."""
    with suppress(OSError):
        mapped = Path(f"/proc/{pid}/maps").read_text()
        return set(re.findall(r"/dev/shm/(?:mpich_|vader_|sm_segment|nccl-)\S+$", mapped, re.M))
    return set()


def oom_kills() -> int:
    """How many processes the kernel has killed for want of memory, in this container or else on this machine."""
    for file in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(file).read_text(), re.M):
                return int(found[1])
    return 0
