"""A command that a script starts, and the conditions under which the script starts it."""

from dataclasses import dataclass

from pipeline.importing.shell.files import ScriptFiles


@dataclass(frozen=True)
class ScriptBranch:
    """One outcome of an `if`, `case`, `&&` or `||` that only running the script would decide."""

    decision_id: int  # an id that the branches of one decision share
    index: int  # the branch's position in its decision
    succeeded: "tuple[Command, ...]" = ()  # the commands whose success leads here
    failed: "tuple[Command, ...]" = ()  # the commands whose failure leads here


BranchPath = tuple[ScriptBranch, ...]  # nested branches, from the outermost


@dataclass(frozen=True, eq=False)
class Command:
    """A command with its words expanded, and the state of the shell that starts it."""

    words: list[str]  # the launchers, even those around an enclosing `bash -c`, and then the command's own words
    place: str  # where the command is, such as "line 3 of build.sh"
    environment: dict[str, str]
    files: ScriptFiles
    branches: BranchPath = ()  # the branches that the command is in
    earlier_exits: tuple[BranchPath, ...] = ()  # the branches in which the script ends before this command

    def excludes(self, other: "Command") -> bool:
        """Returns whether a run of the script in which one of the two commands succeeds never starts the other."""
        for ours, theirs in zip(self.branches, other.branches, strict=False):
            if ours.decision_id == theirs.decision_id and ours.index != theirs.index:
                return True
        return self._is_skipped_after(other) or other._is_skipped_after(self)

    def is_fallback_for(self, other: "Command") -> bool:
        """Returns whether this command starts only after `other` has failed."""
        return _starts_with(self.branches, other.branches) and self._is_skipped_on_success_of(other)

    def _is_skipped_after(self, other: "Command") -> bool:
        """Returns whether `other`'s success skips this command, or `other` is in a branch that ends the script."""
        if self._is_skipped_on_success_of(other):
            return True
        return any(_starts_with(other.branches, path) for path in self.earlier_exits)

    def _is_skipped_on_success_of(self, other: "Command") -> bool:
        """Returns whether the two commands are related as in `other || this` or `other && exit; this`."""
        if any(other in branch.failed for branch in self.branches):
            return True
        return any(other in path[-1].succeeded for path in self.earlier_exits)


def _starts_with(path: BranchPath, prefix: BranchPath) -> bool:
    return path[: len(prefix)] == prefix
