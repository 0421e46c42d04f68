"""Lists of hosts, and which ranks go on each."""

import re
from collections.abc import Sequence

from pipeline.config import Config
from pipeline.errors import Refused
from pipeline.spec.model import Layout
from pipeline.store.files import absolute
from pipeline.text import count, decode

# MPICH's form, and Open MPI's. A name cannot begin with a dash, which ssh would take for an option.
_ENTRY = re.compile(r"(\w[\w.@-]*)(?:(?::|\s+slots\s*=\s*)([1-9]\d{0,5}))?(?:\s+max[_-]slots\s*=\s*\d+)?", re.ASCII)

Slots = dict[str, int | None]  # the most ranks that each host may take, where that is stated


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
            lines = decode(absolute(settings.hostfile).read_bytes()).splitlines()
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


def even_share(layout: Layout, hosts: int) -> int:
    """The ranks on each host, where nothing limits them and all the hosts are to be used."""
    return -(-layout.pp // hosts) * layout.tp if layout.pp >= hosts else -(-layout.world_size // hosts)


def place(layout: Layout, room: dict[str, int], holder: str, fix: str) -> dict[str, int]:
    """Consecutive ranks for each host in turn. A tp group exchanges data twice a layer, so it stays whole if it can."""
    if (total := sum(room.values())) < layout.world_size:
        raise Refused(
            f"parallel.tp={layout.tp} × pp={layout.pp} needs {count(layout.world_size, 'rank')}, "
            f"and {holder} has room for {total}. {fix}"
        )
    whole = {name: ranks - ranks % layout.tp for name, ranks in room.items()}
    placed, left = {}, layout.world_size
    for name, ranks in (whole if sum(whole.values()) >= left else room).items():
        if taken := min(ranks, left):
            placed[name], left = taken, left - taken
    return placed
