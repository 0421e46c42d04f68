"""Walks a script's syntax tree. Where only a real run would decide which way the script goes, it follows every way."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from pipeline.errors import Problem, Refused
from pipeline.importing import wrappers
from pipeline.importing.shell import syntax, unknown
from pipeline.importing.shell.builtins import Status, find_builtin, negate
from pipeline.importing.shell.command import Command
from pipeline.importing.shell.files import WORKING_FOLDER, SourceText, parse_env_file
from pipeline.importing.shell.flow import ShellExit, ShellReturn
from pipeline.importing.shell.parser import parse_script, parse_template
from pipeline.importing.shell.state import FOLDER, ShellState
from pipeline.importing.shell.syntax import Node, ShellSyntaxError
from pipeline.importing.shell.variables import ARGUMENTS, Variables

MAX_STEPS = 20_000
SHORTEN_SCRIPT_ADVICE = "Give only the commands to import"

_ASSUMED_TO_SUCCEED = ("true", ":", "mkdir", "echo", "set", "source", ".")
_DATA_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".env", ".jinja", ".txt")
# Files that set up the user's own environment, which is never read.
_PROFILE_NAME = re.compile(r"activate|conda\.sh|\.?(bashrc|zshrc|profile|bash_profile)")


class Shell:
    """A simulated bash. Each `_run_` method simulates a part of a script.

    A method that returns a Status returns whether that part succeeds, or None if only running the script would tell.
    """

    def __init__(self) -> None:
        self._state = ShellState(self._substitute_output)
        self.functions: dict[str, Node] = {}
        self.called: set[str] = set()  # the names of the functions that have been called
        self._scripts: dict[str, SourceText] = {}  # the scripts read so far, by base name
        self._piped_text: SourceText | None = None  # what `cat` has passed to the next stage of a pipe
        self._num_steps = 0

    @property
    def commands(self) -> list[Command]:
        """Returns the list of the commands found so far, in order."""
        return self._state.commands

    def place(self, line: int) -> str:
        """Returns how messages refer to a line of the latest script."""
        return self._state.place(line)

    def read(self, text: str, name: str = "", roots: Sequence[Path] = (), first_line: int = 1) -> None:
        """Adds a script's commands to `commands`. Raises Refused if the script is invalid or too complex.

        Variables and functions carry over to later scripts, which may also `source` this one by its base name.
        Files that the script names are looked for under `roots`.
        """
        self._state.start_script(name, roots)
        try:
            with self._state.flow.catch(ShellExit, ShellReturn):
                self._run_block(parse_script(text, first_line))
        except ShellSyntaxError as error:
            cause = f"The script cannot be read: {self.place(error.line)} {error.cause}"
            raise Refused(Problem(cause, advice="Correct it, or give only the commands to import")) from None
        except RecursionError:
            cause = "The script's functions or blocks are nested too deeply"
            raise Refused(Problem(cause, advice=SHORTEN_SCRIPT_ADVICE)) from None
        self._scripts[posixpath.basename(name)] = SourceText(text)

    def add_file(self, name: str, text: str) -> None:
        """Adds a file, under its base name, that later commands may run or read."""
        self._state.write_file(name, SourceText(text))

    def interpolate(self, template: str, defaults: Mapping[str, str]) -> str:
        """Returns the template with its variables expanded. `defaults` apply where no script has set a variable.

        Raises ValueError if the template is malformed. The caller puts the file's name before the message.
        """
        variables = Variables(self._substitute_output)
        for name, value in defaults.items():
            variables.set(name, [value])
        variables.values |= self._state.variables.values
        try:
            return variables.expand_to_text(parse_template(template))
        except (ShellSyntaxError, RecursionError):
            raise ValueError("has a `${` that is never closed") from None

    def _run_block(self, nodes: Sequence[Node]) -> Status:
        """Simulates each node in turn, and returns the status of the last."""
        status: Status = True
        for node in nodes:
            status = self._run_node(node)
        return status

    def _run_node(self, node: Node) -> Status:
        """Simulates a node of any type, and returns its status. Raises Refused after MAX_STEPS nodes.

        The status is always None for a subshell, a `case`, a loop or a function's definition.
        """
        self._num_steps += 1
        if self._num_steps > MAX_STEPS:
            cause = f"The script takes more than {MAX_STEPS:,} steps to follow"
            raise Refused(Problem(cause, advice=SHORTEN_SCRIPT_ADVICE, limit=MAX_STEPS))

        match node:
            case syntax.SimpleCommand():
                return self._run_simple_command(node)
            case syntax.AndOrList():
                return self._run_and_or_list(node.items, status=True)
            case syntax.Pipe():
                return self._run_pipe(node)
            case syntax.CommandGroup(subshell=False):
                return self._run_block(node.body)
            case syntax.CommandGroup():
                with self._state.subshell():
                    self._run_block(node.body)
            case syntax.If():
                return self._run_if(node)
            case syntax.Case():
                self._run_case(node)
            case syntax.Loop():
                self._run_loop(node)
            case syntax.FunctionDefinition():
                self.functions[node.name] = node.body
        return None

    def _run_if(self, node: syntax.If) -> Status:
        """Simulates the branch that the condition selects, and returns its status.

        If the condition is unknown, simulates both branches and returns None.
        """
        start = len(self.commands)
        holds = self._run_block(node.condition)
        if holds is not None:
            return self._run_block(node.then if holds else node.otherwise)

        on_true = partial(self._run_block, node.then)
        on_false = partial(self._run_block, node.otherwise)
        self._state.flow.follow_condition(node.condition[-1], self.commands[start:], on_true, on_false)
        return None

    def _run_and_or_list(self, items: Sequence[tuple[str, Node]], status: Status) -> Status:
        """Simulates commands joined by && and ||, and returns their status. `status` is that of the command before."""
        for index, (operator, node) in enumerate(items):
            needs_success = operator == "&&"
            if status != needs_success:
                continue
            start = len(self.commands)
            status = self._run_node(node)
            rest = items[index + 1 :]
            if status is None and rest:
                on_success = partial(self._run_and_or_list, rest, status=True)
                on_failure = partial(self._run_and_or_list, rest, status=False)
                self._state.flow.follow_condition(node, self.commands[start:], on_success, on_failure)
                break
        return status

    def _run_pipe(self, pipe: syntax.Pipe) -> Status:
        """Simulates each stage in a subshell, and returns None. For `! command`, returns the negated status instead."""
        if len(pipe.stages) == 1:
            return negate(self._run_node(pipe.stages[0]))
        for stage in pipe.stages:
            with self._state.subshell():
                self._run_node(stage)
        self._piped_text = None
        return None

    def _run_case(self, node: syntax.Case) -> None:
        """Simulates every branch whose pattern may be the first to match."""
        variables = self._state.variables
        subject = variables.expand_to_text(node.subject)
        possible_bodies: list[list[Node]] = []
        for pattern_words, body in node.branches:
            patterns = [variables.expand_to_text(word) for word in pattern_words]
            if "*" not in patterns and unknown.is_in(subject + "".join(patterns)):
                possible_bodies.append(body)
            elif any(fnmatchcase(subject, pattern) for pattern in patterns):
                possible_bodies.append(body)
                break
        else:
            possible_bodies.append([])  # no pattern is sure to match
        self._state.flow.follow_cases([partial(self._run_block, body) for body in possible_bodies])

    def _run_loop(self, loop: syntax.Loop) -> None:
        """Simulates a loop's body as one pass, in which every variable that the loop changes is unknown.

        A `for` over a single known value is simulated exactly.
        """
        variables = self._state.variables
        values = variables.expand_to_fields(loop.values)
        has_one_plain_value = len(values) == 1 and not re.search(r"[\0*?{]", values[0])  # no unknown, glob or brace
        if loop.variable and has_one_plain_value:
            variables.set(loop.variable, values)
            with self._state.flow.catch(ShellReturn):
                self._run_block(loop.body)
            return

        reason = "changes in a loop"
        if loop.variable:
            variables.forget([loop.variable], reason)
        values_before = dict(variables.values)
        start = len(self.commands)
        # The first pass only finds the variables that the body changes. The second pass's commands are kept.
        for _ in range(2):
            del self.commands[start:]
            with self._state.flow.catch(ShellExit, ShellReturn):
                self._run_block(loop.body)
            variables.merge([values_before, variables.values], reason)

    def _substitute_output(self, body: list[Node]) -> str:
        """Simulates the body of `$(body)`, and returns its output: an unknown marker, or "" for an empty body.

        `$(pwd)` gives WORKING_FOLDER, the marker that paths can be resolved against.
        """
        if not body:  # a comment in backticks, between continued lines
            return ""
        start = len(self.commands)
        with self._state.subshell():
            self._run_block(body)
        if [command.words for command in self.commands[start:]] == [["pwd"]]:
            return WORKING_FOLDER
        return unknown.marker("$(…)", "is a command's output")

    def _run_simple_command(self, command: syntax.SimpleCommand) -> Status:
        """Simulates an assignment, function call, builtin or program, and returns its status: None for a function.

        A data file that the command's output is redirected to is recorded, with unknown content.
        """
        state = self._state
        words = state.variables.expand_to_fields(command.words)
        if not words or words[0] in syntax.DECLARATION_BUILTINS:
            state.declare(words, command.assignments)
            return True

        stdin = self._take_stdin(command)
        output_files = state.variables.expand_to_fields([command.output_file or ()])
        if words[0] in ("cat", "tee") and stdin:
            self._copy_stdin(words, stdin, output_files, append=command.appends)
            return True
        for path in output_files:
            if path.endswith(_DATA_FILE_SUFFIXES):  # otherwise an older file of that name would be read
                content = unknown.marker(f"the file written on {self.place(command.line)}", "is a command's output")
                state.write_file(path, SourceText(content))

        with state.local_scope():
            state.declare(["local"], command.assignments)
            assigned_names = [assignment.name for assignment in command.assignments]
            environment = state.variables.as_environment([*state.exported, *assigned_names])
            if words[0] in self.functions:
                self._call_function(words[0], words[1:])
                return None
        return self._run_words(words, command.line, environment, stdin)

    def _take_stdin(self, command: syntax.SimpleCommand) -> SourceText | None:
        """Returns the command's here-document, or else the text piped to it, or None. Piped text is used up."""
        piped_text = self._piped_text
        self._piped_text = None
        if command.stdin is None:
            return piped_text
        return SourceText(self._state.variables.expand_to_text(command.stdin), command.stdin_line)

    def _copy_stdin(self, words: list[str], stdin: SourceText, output_files: list[str], *, append: bool) -> None:
        """Simulates `cat` or `tee`, which copies its input to files, or else to the next stage of a pipe."""
        if words[0] == "tee":
            output_files = [word for word in words[1:] if word != "-a"]
        for path in output_files:
            self._state.write_file(path, stdin, append=append or "-a" in words)
        self._piped_text = None if output_files else stdin

    def _call_function(self, name: str, arguments: list[str]) -> None:
        """Simulates a function's body, with `arguments` as $1, $2 and so on, and adds its name to `called`."""
        self.called.add(name)
        self._state.set_local_arguments(arguments)
        with self._state.flow.catch(ShellReturn):
            self._run_node(self.functions[name])

    def _run_words(self, words: list[str], line: int, environment: dict[str, str], stdin: SourceText | None) -> Status:
        """Simulates the builtin or the program that the expanded words name, and returns its status.

        Raises ShellExit for `exit` or `exec PROGRAM`, and ShellReturn for `return`, `break` or `continue`.
        """
        builtin = find_builtin(words)
        if builtin:
            return builtin(self._state, words, line)

        name, *arguments = words
        if name == "eval":
            is_wholly_unknown = arguments and unknown.with_ellipses(arguments[0]) == unknown.ELLIPSIS
            if is_wholly_unknown:  # such text may set any variable
                self._state.variables.unread_file = "`eval $(…)`"
            return self._run_block(parse_script(" ".join(arguments), line))
        if name in ("source", ".") and arguments:
            self._source_file(words, line)
            return True

        self._start_program(words, line, environment, stdin)
        if name == "exec" and arguments:
            raise ShellExit
        return True if name in _ASSUMED_TO_SUCCEED else None

    def _source_file(self, words: list[str], line: int) -> None:
        """Simulates `source FILE`. A profile, such as .bashrc, is only recorded as a command.

        A file that cannot be read or parsed is recorded too, and makes unknown the variables that it may have set.
        A script that `read` has already taken is simulated again, but its commands are not added twice.
        """
        state = self._state
        name = wrappers.base_name(words[1])
        if _PROFILE_NAME.fullmatch(name):
            state.record_command(words, line, {})
            return

        source = self._scripts.get(name) or state.files().read(words[1], state.launchers)
        body = None
        if source and not source.text.startswith(unknown.DELIMITER):
            with suppress(ShellSyntaxError):
                body = parse_script(source.text)
        if body is None:
            state.record_command(words, line, {})
            state.note_unread_file(name)
            return

        start = len(self.commands)
        outer_name = state.script_name
        state.script_name = name
        try:
            with state.flow.catch(ShellReturn):
                self._run_block(body)
        finally:
            state.script_name = outer_name
        if name in self._scripts:  # its commands were recorded when it was read
            del self.commands[start:]

    def _start_program(
        self, words: list[str], line: int, environment: dict[str, str], stdin: SourceText | None
    ) -> None:
        """Records a program. If the program is a shell whose script is known, simulates that script instead."""
        state = self._state
        words = wrappers.with_entrypoint(words)
        written_scripts = [name for name in state.written_files if not name.endswith(_DATA_FILE_SUFFIXES)]
        inner = wrappers.inner_shell(words, written_scripts)
        script = stdin
        if inner and inner.text is not None:
            script = SourceText(inner.text, line)
        elif inner and inner.file:
            script = state.written_files[inner.file]

        if inner and script:
            self._run_inner_shell(inner, script, environment)
        else:
            state.record_command(words, line, environment)

    def _run_inner_shell(self, inner: wrappers.InnerShell, script: SourceText, environment: dict[str, str]) -> None:
        """Simulates a script in a new shell, which has only the variables that its launchers pass on."""
        state = self._state
        files = state.files()
        with state.subshell({"HOME": ["~"], ARGUMENTS: inner.arguments, FOLDER: [files.folder]}):
            state.exports_all = False
            passed: dict[str, str] = {}
            for path in wrappers.values_of(inner.launchers, "--env-file"):
                env_file = files.read(path)
                if env_file:
                    passed |= parse_env_file(env_file.text)
                else:
                    state.variables.unread_file = wrappers.base_name(path)
            passed |= wrappers.environment(inner.launchers, environment)

            for name, value in passed.items():
                state.variables.set(name, [value])
            state.exported = set(passed)
            state.launchers = [*state.launchers, *inner.launchers]
            self._run_block(parse_script(script.text, script.line))
