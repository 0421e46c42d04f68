"""Reads the list of hosts, checks that each host can run the ranks, and finds the address that they call."""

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
from pipeline.errors import Problem, Refused
from pipeline.launch import host_probe
from pipeline.launch.processes import launcher_env
from pipeline.spec.launch import Host, Launch
from pipeline.store.files import absolute
from pipeline.system.network import address_towards
from pipeline.text import decode_text

_PROBE_TIMEOUT_S = 60
_MAX_PARALLEL_PROBES = 32
_COMMAND_NOT_FOUND = 127  # a shell's exit status
_MAX_QUOTED_CHARS = 80
# Matches MPICH's form and Open MPI's. A name cannot begin with a dash, which ssh would take for an option.
_HOST_ENTRY = re.compile(
    r"(?P<name>\w[\w.@-]*)(?:(?::|\s+slots\s*=\s*)(?P<slots>[1-9]\d{0,5}))?(?:\s+max[_-]slots\s*=\s*\d+)?", re.ASCII
)

HostSlots = dict[str, int | None]  # the most ranks that each host may take, or None where the user did not say


def is_this_machine(name: str) -> bool:
    """Returns whether a host's name is a loopback name or this machine's own. No name is resolved."""
    hostname = socket.gethostname()
    short_hostname = hostname.partition(".")[0]
    return name in ("localhost", "127.0.0.1", hostname, short_hostname)


def driver_address_for(hosts: Sequence[Host], configured: str) -> str | None:
    """Returns `configured`, the `launch.address` setting, or None if every host is this machine."""
    if all(is_this_machine(host.name) for host in hosts):
        return None
    return configured


def resolve_driver_address(launch: Launch) -> tuple[str, str] | None:
    """Returns the address that the driver listens on and the name that hosts call, or None if all ranks are local."""
    if not launch.address:
        return None
    if launch.address == "auto":
        return address_towards(host.name for host in launch.hosts)
    return launch.address, launch.address


def parse_list(value: str | Sequence[str] | None) -> list[str]:
    """Returns the items of a setting that is written as `a,b`, as `[a, b]` or as a YAML list."""
    if isinstance(value, str):
        value = value.strip().strip("[]").split(",")
    items = [word.strip().strip("'\"") for word in value or ()]
    return [item for item in items if item]


def read_hosts(config: Config) -> HostSlots:
    """Returns the slots of each host in `launch.hosts` or `launch.hostfile`, or None for a host that states none.

    Raises Refused if both are set, or if the list is unreadable, empty or malformed.
    """
    settings = config.settings.launch
    if settings.hosts and settings.hostfile:
        raise Refused(config.problem("launch.hostfile", "cannot be combined with launch.hosts", advice="Keep one"))

    if settings.hostfile:
        key = "launch.hostfile"
        entries = _read_hostfile(config, settings.hostfile)
    else:
        key = "launch.hosts"
        entries = [(key, entry) for entry in parse_list(settings.hosts)]
    if not entries:
        advice = "Try launch.hosts=a,b, or launch.hostfile=FILE with one host on each line"
        raise Refused(Problem("has no hosts", advice=advice, key="launch", value="hosts"))

    slots: HostSlots = {}
    for location, entry in entries:
        name, num_slots = _parse_host_entry(entry, key, location)
        if name in slots:  # as in every MPI, a host that is named again takes more ranks
            num_slots = (slots[name] or 1) + (num_slots or 1)
        slots[name] = num_slots
    return slots


def _read_hostfile(config: Config, hostfile: str) -> list[tuple[str, str]]:
    """Returns the location and the text of each line that is not blank or a comment.

    Raises Refused if the file cannot be read.
    """
    try:
        text = decode_text(absolute(hostfile).read_bytes())
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise Refused(config.problem("launch.hostfile", f"cannot be read: {reason}", advice="Check the file")) from None

    entries = []
    for number, line in enumerate(text.splitlines(), 1):
        entry = line.partition("#")[0].strip()
        if entry:
            entries.append((f"line {number} of {hostfile}", entry))
    return entries


def _parse_host_entry(entry: str, key: str, location: str) -> tuple[str, int | None]:
    """Returns the host's name, and its number of slots or None. Raises Refused if the entry is malformed."""
    match = _HOST_ENTRY.fullmatch(entry)
    if not match:
        quoted = entry[:_MAX_QUOTED_CHARS]
        advice = "Write a name, name:4 or name slots=4"
        subject = f"{quoted!r} in {location}"
        raise Refused(Problem("is not a host", advice=advice, key=key, value=quoted, subject=subject))
    num_slots = int(match["slots"]) if match["slots"] else None
    return match["name"], num_slots


def check_hosts(launch: Launch, files: Mapping[Path, str]) -> None:
    """Raises Refused, naming each other host that is unreachable, has other versions, or cannot read one of `files`.

    `files` maps each path to its description for the message, such as "the engine".
    """
    remote_hosts = [host for host in launch.hosts if not is_this_machine(host.name)]
    if not remote_hosts:
        return

    local_versions = host_probe.package_versions()
    problems = []
    with ThreadPoolExecutor(_MAX_PARALLEL_PROBES) as pool:
        for host_problems in pool.map(lambda host: _host_problems(host, launch, local_versions, files), remote_hosts):
            problems += host_problems
    if problems:
        raise Refused(*problems)


def _host_problems(
    host: Host, launch: Launch, local_versions: dict[str, str], files: Mapping[Path, str]
) -> list[Problem]:
    """Returns every reason why one host cannot run the ranks."""
    try:
        remote_versions, unreadable_files = _probe_host(host, launch, list(files))
    except Refused as refusal:
        return list(refusal.details)

    problems = _version_problems(host, local_versions, remote_versions)
    for path in map(Path, unreadable_files):
        advice = "Put it on a file system that every host has at the same path"
        problems.append(_host_problem(host, f"cannot see {files[path]}, {path.parent}", advice))
    return problems


def _probe_host(host: Host, launch: Launch, files: Sequence[Path]) -> tuple[dict[str, str], list[str]]:
    """Runs `host_probe` on a host, and returns its package versions and the files that it cannot read.

    Raises Refused if the probe does not run.
    """
    env = launcher_env(launch)
    search_paths = [f"{name}={env[name]}" for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in env]
    command = ["env", *search_paths, sys.executable, "-P", "-", *map(str, files)]
    login_test = shlex.join([*host.shell, "true"])
    try:
        process = subprocess.run(
            [*host.shell, shlex.join(command)],
            input=Path(host_probe.__file__).read_bytes(),
            capture_output=True,
            timeout=_PROBE_TIMEOUT_S,
            env=env,
            start_new_session=True,  # with no terminal, ssh fails rather than ask for a password
        )
    except subprocess.TimeoutExpired:
        raise Refused(_host_problem(host, f"did not answer in {_PROBE_TIMEOUT_S} s", f"Check `{login_test}`")) from None

    if match := re.search(rb"^probed (.*)", process.stdout, re.M):  # a login script may print other lines
        versions, unreadable_files = json.loads(match[1])
        return versions, unreadable_files

    if process.returncode == _COMMAND_NOT_FOUND:
        raise Refused(_host_problem(host, f"has no {sys.executable}", "Install the package there, at the same path"))
    stderr_lines = process.stderr.decode(errors="replace").strip().splitlines()
    reason = stderr_lines[-1].rstrip(".") if stderr_lines else f"exit status {process.returncode}"
    raise Refused(_host_problem(host, f"cannot be used: {reason}", f"`{login_test}` must work without a password"))


def _version_problems(host: Host, local_versions: dict[str, str], remote_versions: dict[str, str]) -> list[Problem]:
    """Returns a problem for each package that the host lacks or has at another version than this machine."""
    problems = []
    for package, local_version in local_versions.items():
        remote_version = remote_versions.get(package)
        if remote_version == local_version:
            continue
        if remote_version is None and package in host_probe.OPTIONAL_PACKAGES:
            continue
        found = f"no {package}" if remote_version is None else f"{package} {remote_version}"
        cause = f"has {found}, and this machine has {local_version}"
        problems.append(_host_problem(host, cause, "Install the same on both"))
    return problems


def _host_problem(host: Host, cause: str, advice: str) -> Problem:
    return Problem(cause, advice=advice, subject=f"Host {host.name}")
