"""What planning has to tell the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.errors import Problem, Problems, Refused, as_problem
from pipeline.spec.plan import Stage


class Findings(Problems):
    """Problems refuse the Plan. Obstacles refuse only a command that reaches their stage. Notes inform."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[str] = []
        self.obstacles: list[tuple[Stage, Problem]] = []

    def obstruct(self, stage: Stage, *problems: Problem | str) -> None:
        self.obstacles += [(stage, as_problem(problem)) for problem in problems]

    @contextmanager
    def obstructing(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            self.obstruct(stage, *refusal.details)
