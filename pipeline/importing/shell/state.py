"""What a simulated shell knows at one point of a script, and the commands that it has found so far."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pipeline.importing.shell import syntax, unknown
from pipeline.importing.shell.command import Command
from pipeline.importing.shell.files import ScriptFiles, SourceText
from pipeline.importing.shell.flow import ControlFlow, ShellExit, ShellReturn
from pipeline.importing.shell.variables import ARGUMENTS, Values, Variables, unread_file_reason

# The working folder is kept as a variable of this name, since subshells and branches treat it like one.
FOLDER = "."


class ShellState:
    """The variables, scopes and files of a simulated shell. `substitute` returns the output of a `$(...)`."""

    def __init__(self, substitute: Callable[[list[syntax.Node]], str]) -> None:
        self.commands: list[Command] = []
        self.variables = Variables(substitute)
        self.variables.set(FOLDER, ["."])
        self.flow = ControlFlow(self.variables)
        self.exported: set[str] = set()
        self.exports_all = False  # True after `set -a`
        self.launchers: list[str] = []  # the words before the inner shell that is being simulated, if any
        self.script_name = ""
        self.written_files: dict[str, SourceText] = {}  # the files that the script has written, by base name
        self._roots: Sequence[Path] = ()
        self._values_before_script: Values = {}
        self._shadowed: list[dict[str, list[str] | None]] = []  # for each open scope, the values to put back

    def start_script(self, name: str, roots: Sequence[Path]) -> None:
        """Begins a new script: resets the working folder, and keeps the variables that earlier scripts left.

        `roots` are the folders in which the script may be started, so the files that it names are looked for there.
        """
        self.script_name = name
        self._roots = roots
        self.variables.set(FOLDER, ["."])
        self._values_before_script = dict(self.variables.values)

    def place(self, line: int) -> str:
        """Returns "line 3", or "line 3 of build.sh" if the current script has a name."""
        if self.script_name:
            return f"line {line} of {self.script_name}"
        return f"line {line}"

    def files(self) -> ScriptFiles:
        """Returns the files that a command can see at this point."""
        return ScriptFiles(self.written_files, self._roots, self.variables.values[FOLDER][0])

    def write_file(self, path: str, content: SourceText, *, append: bool = False) -> None:
        """Records that the script writes a file. Nothing is written to disk.

        The file is stored by its base name, so it replaces one of that name in any folder.
        """
        existing = self.files().read(path) if append else None
        if existing:
            content = replace(existing, text=existing.text + content.text)
        # This makes a new dict, since earlier commands keep the files as they were.
        self.written_files = self.written_files | {posixpath.basename(path): content}

    def record_command(self, words: list[str], line: int, environment: dict[str, str]) -> None:
        """Adds a command to `commands`, with the current launchers before its words."""
        command = Command(
            words=[*self.launchers, *words],
            place=self.place(line),
            environment=environment,
            files=self.files(),
            branches=self.flow.branches,
            earlier_exits=self.flow.earlier_exits,
        )
        self.commands.append(command)

    def declare(self, words: Sequence[str], assignments: Sequence[syntax.Assignment]) -> None:
        """Applies assignments. `words` is a builtin such as `export` with its other arguments, or is empty.

        The builtin may also export the variables or make them local. An unknown name counts as a file that cannot be
        read.
        """
        builtin = words[0] if words else None
        names = [*words[1:], *(assignment.name for assignment in assignments)]
        if builtin in ("local", "declare") and self._shadowed:
            for name in names:
                self._shadowed[-1].setdefault(name, self.variables.values.get(name))
        for assignment in assignments:
            self.variables.assign(assignment)
        if builtin == "export" or (builtin is None and self.exports_all):
            self.exported |= set(names)
        if any(unknown.is_in(word.partition("=")[0]) for word in words):  # as in `export $(cat .env)`
            self.note_unread_file(f"`{builtin} $(…)`")

    def set_local_arguments(self, arguments: list[str]) -> None:
        """Sets $1, $2 and so on until the innermost scope ends."""
        self._shadowed[-1][ARGUMENTS] = self.variables.values.get(ARGUMENTS)
        self.variables.set(ARGUMENTS, arguments)

    def note_unread_file(self, file: str) -> None:
        """Records that the script loads a file that we cannot read, and which may therefore set any variable.

        The variables that this script has changed become unknown, as do those never set. Values from before this script
        are kept.
        """
        self.variables.unread_file = file
        changed = [
            name
            for name, items in self.variables.values.items()
            if name.isidentifier() and items != self._values_before_script.get(name)
        ]
        self.variables.forget(changed, unread_file_reason(file))

    @contextmanager
    def local_scope(self) -> Iterator[None]:
        """Opens a scope. When the block ends, the variables that it declared as local get their old values back."""
        self._shadowed.append({})
        try:
            yield
        finally:
            values = self.variables.values | self._shadowed.pop()
            self.variables.values = {name: items for name, items in values.items() if items is not None}

    @contextmanager
    def subshell(self, values: Values | None = None) -> Iterator[None]:
        """Runs the block as a subshell: its changes to variables, exports and launchers are undone afterwards.

        An `exit` or `return` ends only the block. The subshell starts with `values`, or else with the current
        variables.
        """
        outer_values = self.variables.values
        outer_unread_file = self.variables.unread_file
        outer_exported = self.exported
        outer_exports_all = self.exports_all
        outer_launchers = self.launchers

        self.variables.values = dict(outer_values if values is None else values)
        self.exported = set(outer_exported)
        with self.flow.catch(ShellExit, ShellReturn):  # so the lines below run after an `exit` too
            yield

        self.variables.values = outer_values
        self.variables.unread_file = outer_unread_file
        self.exported = outer_exported
        self.exports_all = outer_exports_all
        self.launchers = outer_launchers
