"""Follows every branch of a decision that only running the script would make, and knows which one it is in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count

from pipeline.importing.shell import syntax
from pipeline.importing.shell.command import Branch, Command, Route
from pipeline.importing.shell.variables import Variables

Body = Callable[[], object]


class Exit(Exception):
    """The shell ends: `exit`, or `exec` with a program."""


class Return(Exception):
    """A function, a sourced file or a loop's body ends."""


class Flow:
    def __init__(self, variables: Variables) -> None:
        self.route: Route = ()
        self._ends: list[tuple[Route, type[Exception]]] = []
        self._choices = count()
        self._variables = variables

    @property
    def exits(self) -> tuple[Route, ...]:
        """The routes that end before the present command."""
        return tuple(route for route, _ in self._ends)

    @contextmanager
    def until(self, *kinds: type[Exception]) -> Iterator[None]:
        """A block after which the script goes on, even where one of `kinds` ended it."""
        start = len(self._ends)
        with suppress(*kinds):
            yield
        self._ends[start:] = [(route, kind) for route, kind in self._ends[start:] if kind not in kinds]

    def choose(self, bodies: Sequence[Body]) -> None:
        """Follows the possible branches of a `case`."""
        if len(bodies) == 1:
            bodies[0]()
            return
        choice = next(self._choices)
        self._follow([(Branch(choice, number), body) for number, body in enumerate(bodies)])

    def test(self, condition: syntax.Node, commands: Sequence[Command], on_true: Body, on_false: Body) -> None:
        """Follows both outcomes of a condition, which started `commands`."""
        choice, tested = next(self._choices), tuple(commands)
        if isinstance(condition, syntax.Chain) and any(_is_negated(node) for _, node in condition.links):
            tested = ()  # either outcome may come of a failure
        if _is_negated(condition):
            true, false = Branch(choice, 0, failed=tested), Branch(choice, 1, succeeded=tested)
        else:
            true, false = Branch(choice, 0, succeeded=tested), Branch(choice, 1, failed=tested)
        self._follow([(true, on_true), (false, on_false)])

    def _follow(self, branches: Sequence[tuple[Branch, Body]]) -> None:
        """Afterwards a variable is known only if every branch that goes on leaves it the same."""
        variables, outer = self._variables, self.route
        before, outcomes, ended = variables.values, [], 0
        for branch, body in branches:
            variables.values, self.route = dict(before), (*outer, branch)
            try:
                body()
            except (Exit, Return) as end:
                self._ends.append(((*outer, branch), type(end)))
                ended += 1
                if isinstance(end, Exit):
                    continue
            outcomes.append(variables.values)
        self.route = outer
        if not outcomes:
            raise Exit
        variables.merge(outcomes, "depends on a condition")
        if ended == len(branches):
            raise Return


def _is_negated(node: syntax.Node) -> bool:
    return isinstance(node, syntax.Pipe) and node.negated
