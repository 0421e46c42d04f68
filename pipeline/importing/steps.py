"""One command of a known program, with the values that its flags give and the notes that the import makes on it."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.importing.programs import Program
from pipeline.importing.shell.command import Command

# Our settings by dotted key. None is a value that only running the script would give.
SettingValues = dict[str, Any]


@dataclass(frozen=True)
class FlagValue:
    """The value that a flag or its default gives, and where the script gives it."""

    value: Any  # None if the value is unknown or unusable
    shown: str  # the flag as notes quote it, such as "--tp_size 2"
    program: str  # the name of the program or launcher that takes the flag
    place: str  # a line of the script, or the name of a config file
    text: str = ""  # the flag's first value as the program receives it. Empty for a default

    def __str__(self) -> str:
        return f"{self.program} {self.shown} ({self.place})"


@dataclass(eq=False)
class ScriptStep:
    """A command that converts, builds, runs or serves a model.

    `given` and `defaults` are keyed by one of our settings, or by a key from programs.py such as INPUT_DIR.
    """

    program: Program
    name: str  # the program's name, as the command spells it
    command: Command
    given: dict[str, FlagValue] = field(default_factory=dict)
    defaults: dict[str, FlagValue] = field(default_factory=dict)
    producer: "ScriptStep | None" = None  # the step that made the checkpoint or engine that this step reads
    left_out: list[tuple[str, str]] = field(default_factory=list)  # flags that the recipe lacks, each with a reason
    unknown: list[str] = field(default_factory=list)  # notes on what the script does not decide
    differences: list[str] = field(default_factory=list)  # notes on where the recipe behaves differently
    environment: list[str] = field(default_factory=list)  # the names of the variables that affect the program

    def __str__(self) -> str:
        return f"{self.name} ({self.place})"

    @property
    def place(self) -> str:
        """Returns where the command is, such as "line 3 of build.sh"."""
        return self.command.place

    @property
    def chain(self) -> "list[ScriptStep]":
        """Returns this step's producers from the first on, and then this step."""
        if self.producer:
            return [*self.producer.chain, self]
        return [self]

    def defines(self, key: str) -> bool:
        """Returns whether a flag or a default gives `key` a value, even an unknown one."""
        return key in self.given or key in self.defaults

    def known_value(self, key: str) -> FlagValue | None:
        """Returns the flag or default that gives `key`, or None if there is none or its value is unknown."""
        flag = self.given.get(key) or self.defaults.get(key)
        if flag and flag.value is not None:
            return flag
        return None

    def engine_value(self, key: str) -> FlagValue | None:
        """Returns the engine's flag or default for `key`, which is that of the first step in `chain` to have one.

        Returns None if no step has one, or if that step's value is unknown.
        """
        for step in self.chain:
            if step.defines(key):
                return step.known_value(key)
        return None

    def leave_out(self, flag: str, reason: str = "") -> None:
        """Records that the recipe lacks a flag. Without a reason, the note says that we have no such setting."""
        self.left_out.append((flag, reason))

    def drop_setting(self, settings: SettingValues, key: str, reason: str) -> None:
        """Removes `key` from `settings` if it is there, and records that this step's flag for it is left out."""
        if key in settings:
            del settings[key]
            self.leave_out(self.given[key].shown, reason)
