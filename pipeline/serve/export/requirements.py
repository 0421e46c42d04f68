"""The packages that a server needs, and all that those need, at the versions that are installed here."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib.metadata import PackageNotFoundError, distribution
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


class Pins(NamedTuple):
    exact: dict[str, str]
    missing: dict[str, str]  # not installed here, with the range that is asked for

    def lines(self) -> list[str]:
        exact = [f"{name}=={version}" for name, version in sorted(self.exact.items())]
        return exact + [f"{name}{allowed}  # not pinned" for name, allowed in sorted(self.missing.items())]


def pins(requires: Iterable[Requirement], extras: Collection[str], tied: Mapping[str, str]) -> Pins:
    """`tied` has the versions that an engine demands, whatever is installed."""
    found, seen = Pins(dict(tied), {}), set[tuple[str, frozenset[str]]]()
    waiting = list(_applying(requires, extras))
    while waiting:
        wanted = waiting.pop()
        if (key := (name := canonicalize_name(wanted.name), frozenset(wanted.extras))) in seen:
            continue
        seen.add(key)
        try:
            metadata = distribution(name).metadata
        except PackageNotFoundError:
            if name not in tied:
                found.missing[name] = str(wanted.specifier)
            continue
        if found.exact.setdefault(name, metadata["Version"]) == metadata["Version"]:  # another's needs may differ
            waiting += _applying(map(Requirement, metadata.get_all("Requires-Dist") or ()), wanted.extras)
    return found


def _applying(requires: Iterable[Requirement], extras: Collection[str]) -> Iterator[Requirement]:
    for each in requires:
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield each
