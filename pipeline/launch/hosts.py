"""Other machines: their list, whether each can run the ranks, and how they reach this one."""

import json
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.config import Config
from pipeline.errors import Refused
from pipeline.launch import host_probe
from pipeline.launch.processes import environment
from pipeline.spec.launch import Host, Launch
from pipeline.store.files import absolute
from pipeline.system.network import address_towards
from pipeline.text import decode_text

_TIMEOUT_S = 60
# MPICH's form, and Open MPI's. A name cannot begin with a dash, which ssh would take for an option.
_ENTRY = re.compile(r"(\w[\w.@-]*)(?:(?::|\s+slots\s*=\s*)([1-9]\d{0,5}))?(?:\s+max[_-]slots\s*=\s*\d+)?", re.ASCII)
Slots = dict[str, int | None]  # the most ranks that each host may take, where that is stated


def is_this_machine(name: str) -> bool:
    here = socket.gethostname()
    return name in ("localhost", "127.0.0.1", here, here.partition(".")[0])


def address_for(hosts: Sequence[Host], stated: str) -> str | None:
    """The driver needs none for ranks that are all on this machine."""
    return None if all(is_this_machine(host.name) for host in hosts) else stated


def check_hosts(launch: Launch, files: Mapping[Path, str]) -> None:
    """Refuses, naming each host that is out of reach, has other versions, or cannot read one of `files`."""
    if not (others := [host for host in launch.hosts if not is_this_machine(host.name)]):
        return
    ours = host_probe.versions()
    with ThreadPoolExecutor(32) as pool:
        found = list(pool.map(lambda host: _problems(host, launch, ours, files), others))
    if problems := [problem for problems in found for problem in problems]:
        raise Refused(*problems)


def _problems(host: Host, launch: Launch, ours: dict[str, str], files: Mapping[Path, str]) -> list[str]:
    env = environment(launch)
    found_by = [f"{name}={env[name]}" for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in env]
    words = ["env", *found_by, sys.executable, "-P", "-", *map(str, files)]
    try:
        done = subprocess.run(
            [*host.shell, shlex.join(words)],
            input=Path(host_probe.__file__).read_bytes(),
            capture_output=True,
            timeout=_TIMEOUT_S,
            env=env,
            start_new_session=True,  # with no terminal, ssh fails rather than ask for a password
        )
    except subprocess.TimeoutExpired:
        return [f"Host {host.name} did not answer in {_TIMEOUT_S} s. Check `{shlex.join([*host.shell, 'true'])}`."]
    if not (answer := re.search(rb"^probed (.*)", done.stdout, re.M)):  # a login script may print things too
        if done.returncode == 127:
            return [f"Host {host.name} has no {sys.executable}. Install the package there, at the same path."]
        said = done.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {done.returncode}"]
        return [
            f"Host {host.name} cannot be used: {said[-1].rstrip('.')}. "
            f"`{shlex.join([*host.shell, 'true'])}` must work without a password."
        ]
    theirs, unseen = json.loads(answer[1])
    return [
        f"Host {host.name} has {f'{name} {theirs[name]}' if name in theirs else f'no {name}'}, "
        f"and this machine has {version}. Install the same on both."
        for name, version in ours.items()
        if theirs.get(name, version if name in host_probe.OPTIONAL else None) != version
    ] + [
        f"Host {host.name} cannot see {files[Path(file)]}, {Path(file).parent}. "
        "Put it on a file system that every host has at the same path."
        for file in unseen
    ]


def route(launch: Launch) -> tuple[str, str] | None:
    """The address for the driver to listen on, and the name by which the hosts know it."""
    if launch.address != "auto":
        return (launch.address, launch.address) if launch.address else None
    return address_towards(host.name for host in launch.hosts)


def listed(value: str | Sequence[str] | None) -> list[str]:
    """`a,b`, `[a, b]` or a YAML list."""
    if isinstance(value, str):
        value = value.strip().strip("[]").split(",")
    return [item for word in value or () if (item := word.strip().strip("'\""))]


def read_hosts(config: Config) -> Slots:
    settings = config.settings.launch
    if settings.hosts and settings.hostfile:
        raise Refused(f"launch.hosts and {config.cite('launch.hostfile')} are both set. Keep one.")
    entries = [("launch.hosts", entry) for entry in listed(settings.hosts)]
    if settings.hostfile:
        try:
            lines = decode_text(absolute(settings.hostfile).read_bytes()).splitlines()
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise Refused(f"{config.cite('launch.hostfile')} cannot be read: {cause}. Check the file.") from None
        numbered = ((number, line.partition("#")[0].strip()) for number, line in enumerate(lines, 1))
        entries = [(f"line {number} of {settings.hostfile}", entry) for number, entry in numbered if entry]
    if not entries:
        raise Refused("launch=hosts has no hosts. Try launch.hosts=a,b, or launch.hostfile=FILE with one a line.")
    slots: Slots = {}
    for where, entry in entries:
        if not (found := _ENTRY.fullmatch(entry)):
            raise Refused(f"{entry[:80]!r} in {where} is not a host. Write a name, name:4 or name slots=4.")
        name, stated = found[1], int(found[2]) if found[2] else None
        # As in every MPI, a host that is named again takes one more rank.
        slots[name] = (slots[name] or 1) + (stated or 1) if name in slots else stated
    return slots
