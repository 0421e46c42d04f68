"""Pins the packages that a server needs, and their dependencies, to the versions that are installed here."""

from collections.abc import Collection, Iterable, Mapping
from importlib.metadata import PackageNotFoundError, distribution
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


class PinnedPackages(NamedTuple):
    """The contents of a requirements.txt. Both fields are keyed by the package's canonical name."""

    versions: dict[str, str]
    missing: dict[str, str]  # packages that are not installed here, each with the range that is required

    def lines(self) -> list[str]:
        """Returns the lines of requirements.txt, with the pinned packages first."""
        pinned = [f"{name}=={version}" for name, version in sorted(self.versions.items())]
        unpinned = [f"{name}{specifier}  # not pinned" for name, specifier in sorted(self.missing.items())]
        return pinned + unpinned


def pin_packages(
    requires: Iterable[Requirement], extras: Collection[str], required_versions: Mapping[str, str]
) -> PinnedPackages:
    """Returns the installed version of each requirement that applies with these extras, and of its dependencies.

    `required_versions` are those that the engine needs. They are pinned whatever is installed. A package that is not
    installed is listed under `missing`.
    """
    pins = PinnedPackages(dict(required_versions), missing={})
    visited: set[tuple[str, frozenset[str]]] = set()
    pending = _applicable_requirements(requires, extras)
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        name_and_extras = (name, frozenset(requirement.extras))
        if name_and_extras in visited:
            continue
        visited.add(name_and_extras)

        try:
            metadata = distribution(name).metadata
        except PackageNotFoundError:
            if name not in required_versions:
                pins.missing[name] = str(requirement.specifier)
            continue

        pinned_version = pins.versions.setdefault(name, metadata["Version"])
        if pinned_version == metadata["Version"]:  # another version may have other dependencies
            dependencies = map(Requirement, metadata.get_all("Requires-Dist") or ())
            pending += _applicable_requirements(dependencies, requirement.extras)
    return pins


def _applicable_requirements(requires: Iterable[Requirement], extras: Collection[str]) -> list[Requirement]:
    """Returns the requirements whose markers hold in this environment, with no extra or with one of `extras`."""
    applicable = []
    for requirement in requires:
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            applicable.append(requirement)
    return applicable
