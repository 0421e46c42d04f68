"""Follows every branch of a decision that only running the script would make, and tracks the current branch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count

from pipeline.importing.shell import syntax
from pipeline.importing.shell.command import BranchPath, Command, ScriptBranch
from pipeline.importing.shell.variables import Variables

Body = Callable[[], object]  # a function that simulates the commands of one branch


class ShellExit(Exception):
    """Ends the shell, as `exit` does, or `exec` with a program."""


class ShellReturn(Exception):
    """Ends a function, a sourced file or a loop's body."""


class ControlFlow:
    """The branches that the simulation is in, and those that have ended early."""

    def __init__(self, variables: Variables) -> None:
        self.branches: BranchPath = ()
        self._early_ends: list[tuple[BranchPath, type[Exception]]] = []
        self._decision_ids = count()
        self._variables = variables

    @property
    def earlier_exits(self) -> tuple[BranchPath, ...]:
        """Returns the branches that never reach the current command."""
        return tuple(path for path, _ in self._early_ends)

    @contextmanager
    def catch(self, *kinds: type[Exception]) -> Iterator[None]:
        """Suppresses the exceptions `kinds` in the block, and forgets the block's branches that they ended early.

        The commands after the block are thus reached from those branches too.
        """
        start = len(self._early_ends)
        with suppress(*kinds):
            yield
        self._early_ends[start:] = [(path, kind) for path, kind in self._early_ends[start:] if kind not in kinds]

    def follow_cases(self, bodies: Sequence[Body]) -> None:
        """Follows each of the branches that a `case` may take."""
        if len(bodies) == 1:
            bodies[0]()
            return
        decision_id = next(self._decision_ids)
        self._follow_branches([(ScriptBranch(decision_id, index), body) for index, body in enumerate(bodies)])

    def follow_condition(
        self, condition: syntax.Node, commands: Sequence[Command], on_true: Body, on_false: Body
    ) -> None:
        """Follows both outcomes of a condition. `commands` are those that the condition started.

        Like `follow_cases`, raises ShellExit or ShellReturn if every branch ends early.
        """
        tested = tuple(commands)
        if isinstance(condition, syntax.AndOrList) and any(_is_negated(node) for _, node in condition.items):
            tested = ()  # a failure may lead to either outcome

        decision_id = next(self._decision_ids)
        if _is_negated(condition):
            true_branch = ScriptBranch(decision_id, 0, failed=tested)
            false_branch = ScriptBranch(decision_id, 1, succeeded=tested)
        else:
            true_branch = ScriptBranch(decision_id, 0, succeeded=tested)
            false_branch = ScriptBranch(decision_id, 1, failed=tested)
        self._follow_branches([(true_branch, on_true), (false_branch, on_false)])

    def _follow_branches(self, branches: Sequence[tuple[ScriptBranch, Body]]) -> None:
        """Follows each branch from the same variables. A variable stays known if the branches that do not exit agree.

        Raises ShellExit if every branch exits, or else ShellReturn if every branch exits or returns.
        """
        variables = self._variables
        outer_branches = self.branches
        values_before = variables.values
        outcomes = []
        num_ended = 0
        for branch, body in branches:
            path = (*outer_branches, branch)
            self.branches = path
            variables.values = dict(values_before)
            try:
                body()
            except (ShellExit, ShellReturn) as end:
                self._early_ends.append((path, type(end)))
                num_ended += 1
                if isinstance(end, ShellExit):
                    continue
            outcomes.append(variables.values)

        self.branches = outer_branches
        if not outcomes:
            raise ShellExit
        variables.merge(outcomes, "depends on a condition")
        if num_ended == len(branches):
            raise ShellReturn


def _is_negated(node: syntax.Node) -> bool:
    """Returns whether the node is `! command`."""
    return isinstance(node, syntax.Pipe) and node.negated
