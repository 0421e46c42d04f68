"""What planning has to tell the user."""

from pipeline.errors import Problems
from pipeline.spec.plan import Obstacle, Stage


class Findings(Problems):
    """Problems refuse the Plan. Obstacles refuse only a command that reaches their stage. Notes inform."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[str] = []
        self.obstacles: list[Obstacle] = []

    def obstruct(self, stage: Stage, *problems: str) -> None:
        self.obstacles += [Obstacle(stage, problem) for problem in problems]
