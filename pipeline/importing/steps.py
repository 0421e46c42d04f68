"""A step: one command of a known program, and what it states."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.importing.programs import Program
from pipeline.importing.shell.command import Command


@dataclass(frozen=True)
class Fact:
    value: Any  # None where it cannot be known
    flag: str  # with its value, as it is shown
    program: str
    place: str
    text: str = ""  # as the program gets it

    def __str__(self) -> str:
        return f"{self.program} {self.flag} ({self.place})"


@dataclass(eq=False)
class Step:
    program: Program
    name: str
    command: Command
    facts: dict[str, Fact] = field(default_factory=dict)  # by setting, or by one of the meanings in `programs`
    defaults: dict[str, Fact] = field(default_factory=dict)
    source: "Step | None" = None  # what made the checkpoint or engine that it reads
    left_out: list[tuple[str, str]] = field(default_factory=list)  # a flag, and why or what to do
    unknown: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)  # between what it did and what the recipe does
    environment: list[str] = field(default_factory=list)  # the names of the variables that bear on it

    def __str__(self) -> str:
        return f"{self.name} ({self.place})"

    @property
    def place(self) -> str:
        return self.command.place

    @property
    def lineage(self) -> "list[Step]":
        """From the first step to this one."""
        return [*(self.source.lineage if self.source else ()), self]

    def known(self, key: str) -> Fact | None:
        """What it says or leaves to a default, if that can be known."""
        fact = self.facts.get(key) or self.defaults.get(key)
        return fact if fact and fact.value is not None else None

    def inherited(self, key: str) -> Fact | None:
        """The same for what it makes: the first step that has a say decides."""
        return next((step.known(key) for step in self.lineage if key in step.facts | step.defaults), None)

    def drop(self, stated: dict[str, Any], key: str, why: str) -> None:
        """Takes a setting that this step states out of `stated`, and records why."""
        if key in stated:
            del stated[key]
            self.left_out.append((self.facts[key].flag, why))
