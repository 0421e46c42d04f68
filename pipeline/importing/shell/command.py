"""A command that a script starts, and the conditions under which it does."""

from dataclasses import dataclass

from pipeline.importing.shell.files import Files


@dataclass(frozen=True)
class Branch:
    """One way through an `if`, `case`, `&&` or `||` that only running the script would decide."""

    choice: int  # shared by the branches of one decision
    number: int
    succeeded: "tuple[Command, ...]" = ()  # the commands whose success leads here
    failed: "tuple[Command, ...]" = ()


Route = tuple[Branch, ...]  # nested branches, from the outermost


@dataclass(frozen=True, eq=False)
class Command:
    words: list[str]  # its launchers included, even those around a `bash -c` that holds it
    place: str
    environment: dict[str, str]
    files: Files
    route: Route = ()
    exits: tuple[Route, ...] = ()  # the routes on which the script ends before it gets here

    def excludes(self, other: "Command") -> bool:
        """Whether a run of the script in which one of the two succeeds never starts the other."""
        for ours, theirs in zip(self.route, other.route, strict=False):
            if ours.choice == theirs.choice and ours.number != theirs.number:
                return True
        return self._skipped_after(other) or other._skipped_after(self)

    def is_fallback_for(self, other: "Command") -> bool:
        """Whether it runs only when `other` has run and failed."""
        return _starts_with(self.route, other.route) and self._skipped_on_success_of(other)

    def _skipped_after(self, other: "Command") -> bool:
        return self._skipped_on_success_of(other) or any(_starts_with(other.route, end) for end in self.exits)

    def _skipped_on_success_of(self, other: "Command") -> bool:
        if any(other in branch.failed for branch in self.route):
            return True
        return any(other in end[-1].succeeded for end in self.exits)


def _starts_with(route: Route, start: Route) -> bool:
    return route[: len(start)] == start
