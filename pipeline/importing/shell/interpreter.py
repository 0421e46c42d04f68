"""Walks a script's tree. Where it cannot tell which way the script goes, it goes every way."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from pipeline.errors import Refused
from pipeline.importing import wrappers
from pipeline.importing.shell import conditions, syntax, unknown
from pipeline.importing.shell.command import Command
from pipeline.importing.shell.conditions import Status
from pipeline.importing.shell.files import WORKING_FOLDER, Document, Files, env_file_values
from pipeline.importing.shell.flow import Exit, Flow, Return
from pipeline.importing.shell.syntax import Node
from pipeline.importing.shell.variables import ARGUMENTS, Values, Variables, may_be_set_by

MAX_STEPS = 20_000

_SUCCEED = ("true", ":", "cd", "pushd", "popd", "mkdir", "echo", "set", "source", ".")
_FOLDER = "."  # kept among the variables, since subshells and branches treat it alike
_DATA_FILES = (".yaml", ".yml", ".json", ".env", ".jinja", ".txt")
# These set up the user's own environment, which is never consulted.
_PROFILES = re.compile(r"activate|conda\.sh|\.?(bashrc|zshrc|profile|bash_profile)")


class Shell:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.functions: dict[str, Node] = {}
        self.called: set[str] = set()
        self._variables = Variables({}, self._substitute)
        self._exported: set[str] = set()
        self._locals: list[dict[str, list[str] | None]] = []  # for each call, the values to put back
        self._variables.set(_FOLDER, ["."])
        self._exports_all = False
        self._flow = Flow(self._variables)
        self._written: dict[str, Document] = {}  # what the script writes with `cat`, and may then run or read
        self._scripts: dict[str, Document] = {}  # those read so far, by base name
        self._given: Values = {}  # the variables that they left
        self._roots: Sequence[Path] = ()
        self._piped: Document | None = None
        self._launchers: list[str] = []
        self._name, self._steps = "", 0

    def read(self, text: str, name: str = "", roots: Sequence[Path] = (), first_line: int = 1) -> None:
        """Variables carry over from one text to the next. Files that it names are looked for under `roots`."""
        self._name, self._roots = name, roots
        self._variables.set(_FOLDER, ["."])
        self._given = dict(self._variables.values)
        try:
            with self._flow.until(Exit, Return):
                self._block(syntax.parse(text, first_line))
        except syntax.Malformed as error:
            cause = f"The script cannot be read: {self.place(error.line)} {error.cause}"
            raise Refused(f"{cause}. Mend it, or give only the commands to import.") from None
        except RecursionError:
            raise Refused("The script calls or nests itself too deeply. Give only the commands to import.") from None
        self._scripts[posixpath.basename(name)] = Document(text)

    def provide(self, name: str, text: str) -> None:
        """Adds a file that later commands may run or read."""
        self._write([name], Document(text), appends=False)

    def interpolate(self, template: str, defaults: Mapping[str, str]) -> str:
        """`template` with its variables expanded. `defaults` serve where no earlier text has set one."""
        variables = Variables({}, self._substitute)
        for name, value in defaults.items():
            variables.set(name, [value])
        variables.values |= self._variables.values
        try:
            return variables.text(syntax.parse_template(template))
        except (syntax.Malformed, RecursionError):
            raise ValueError("has a `${` that is never closed") from None

    def place(self, line: int) -> str:
        return f"line {line}{f' of {self._name}' * bool(self._name)}"

    def _block(self, nodes: Sequence[Node]) -> Status:
        status: Status = True
        for node in nodes:
            status = self._node(node)
        return status

    def _node(self, node: Node) -> Status:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise Refused(f"The script takes over {MAX_STEPS:,} steps to follow. Give only the commands to import.")
        match node:
            case syntax.Simple():
                return self._simple(node)
            case syntax.Chain():
                return self._chain(node.links, True)
            case syntax.Pipe():
                return self._pipe(node)
            case syntax.Group(subshell=False):
                return self._block(node.body)
            case syntax.Group():
                with self._subshell():
                    self._block(node.body)
            case syntax.If():
                return self._if(node)
            case syntax.Case():
                self._case(self._variables.text(node.subject), node.branches)
            case syntax.Loop():
                self._loop(node)
            case syntax.Function():
                self.functions[node.name] = node.body
        return None

    def _if(self, node: syntax.If) -> Status:
        start = len(self.commands)
        holds = self._block(node.condition)
        if holds is not None:
            return self._block(node.then if holds else node.otherwise)
        self._flow.test(
            node.condition[-1],
            self.commands[start:],
            lambda: self._block(node.then),
            lambda: self._block(node.otherwise),
        )
        return None

    def _chain(self, links: Sequence[tuple[str, Node]], status: Status) -> Status:
        for number, (joint, node) in enumerate(links):
            if status != (joint == "&&"):
                continue
            start, rest = len(self.commands), links[number + 1 :]
            status = self._node(node)
            if status is None and rest:
                on_success, on_failure = partial(self._chain, rest, True), partial(self._chain, rest, False)
                self._flow.test(node, self.commands[start:], on_success, on_failure)
                break
        return status

    def _pipe(self, pipe: syntax.Pipe) -> Status:
        if len(pipe.stages) == 1:
            status = self._node(pipe.stages[0])
            return None if status is None else not status
        for stage in pipe.stages:
            with self._subshell():
                self._node(stage)
        self._piped = None
        return None

    def _case(self, subject: str, branches: Sequence[tuple[list[syntax.Word], list[Node]]]) -> None:
        possible: list[list[Node]] = []
        for words, body in branches:
            patterns = [self._variables.text(word) for word in words]
            if "*" not in patterns and unknown.within(subject + "".join(patterns)):
                possible.append(body)
            elif any(fnmatchcase(subject, pattern) for pattern in patterns):
                possible.append(body)
                break
        else:
            possible.append([])
        self._flow.choose([partial(self._block, body) for body in possible])

    def _loop(self, loop: syntax.Loop) -> None:
        variables, why = self._variables, "changes in a loop"
        values = variables.fields(loop.values)
        if loop.variable and len(values) == 1 and not re.search(r"[\0*?{]", values[0]):
            variables.set(loop.variable, values)
            with self._flow.until(Return):
                self._block(loop.body)
            return
        variables.forget(filter(None, [loop.variable]), why)
        # A rehearsal finds what the body changes, which no pass but the first could count on.
        before, found = dict(variables.values), len(self.commands)
        for _ in range(2):
            del self.commands[found:]
            with self._flow.until(Exit, Return):
                self._block(loop.body)
            variables.merge([before, variables.values], why)

    @contextmanager
    def _subshell(self, values: Values | None = None) -> Iterator[None]:
        variables = self._variables
        saved = variables.values, variables.unread, self._exported, self._launchers
        variables.values = dict(variables.values if values is None else values)
        self._exported = set(self._exported)
        with self._flow.until(Exit, Return):
            yield
        variables.values, variables.unread, self._exported, self._launchers = saved

    def _substitute(self, body: list[Node]) -> str:
        if not body:  # `# a comment` between continued lines
            return ""
        start = len(self.commands)
        with self._subshell():
            self._block(body)
        if [command.words for command in self.commands[start:]] == [["pwd"]]:
            return WORKING_FOLDER
        return unknown.value("$(…)", "is a command's output")

    def _simple(self, command: syntax.Simple) -> Status:
        variables = self._variables
        words = variables.fields(command.words)
        if not words or words[0] in syntax.DECLARERS:
            self._declare(words, command.assignments)
            return True
        document, self._piped = self._piped, None
        if command.document is not None:
            document = Document(variables.text(command.document), command.document_line)
        outputs = variables.fields(filter(None, [command.output]))
        if words[0] in ("cat", "tee") and document:
            if words[0] == "tee":
                outputs = [word for word in words[1:] if word != "-a"]
            self._write(outputs, document, command.appends or "-a" in words)
            self._piped = None if outputs else document
            return True
        # Or an older file of that name would be read in its place.
        unseen = Document(unknown.value(f"the file of {self.place(command.line)}", "is a command's output"))
        self._write([name for name in outputs if name.endswith(_DATA_FILES)], unseen, appends=False)
        names = [assignment.name for assignment in command.assignments]
        with self._scope():
            self._declare(["local"], command.assignments)
            environment = variables.environment([*self._exported, *names])
            if words[0] in self.functions:
                return self._call(words[0], words[1:])
        return self._run(words, command.line, environment, document)

    def _write(self, paths: Sequence[str], document: Document, appends: bool) -> None:
        for path in paths:
            earlier = self._files().read(path) if appends else None
            whole = replace(earlier, text=earlier.text + document.text) if earlier else document
            # A new mapping, since earlier commands keep the files as they were.
            self._written = self._written | {posixpath.basename(path): whole}

    def _files(self) -> Files:
        return Files(self._written, self._roots, self._variables.values[_FOLDER][0])

    def _declare(self, words: Sequence[str], assignments: Sequence[syntax.Assignment]) -> None:
        names = [*words[1:], *(assignment.name for assignment in assignments)]
        if words and words[0] in ("local", "declare") and self._locals:
            self._locals[-1] = {name: self._variables.values.get(name) for name in names} | self._locals[-1]
        for assignment in assignments:
            self._variables.assign(assignment)
        if "export" in words[:1] or (self._exports_all and not words):
            self._exported |= set(names)
        if any(unknown.within(word.partition("=")[0]) for word in words):  # export $(cat .env)
            self._may_have_set(f"`{words[0]} $(…)`")

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._locals.append({})
        try:
            yield
        finally:
            values = self._variables.values | self._locals.pop()
            self._variables.values = {name: items for name, items in values.items() if items is not None}

    def _call(self, name: str, arguments: list[str]) -> Status:
        self.called.add(name)
        self._locals[-1][ARGUMENTS] = self._variables.values.get(ARGUMENTS)
        self._variables.set(ARGUMENTS, arguments)
        with self._flow.until(Return):
            self._node(self.functions[name])
        return None

    def _run(self, words: list[str], line: int, environment: dict[str, str], document: Document | None) -> Status:
        name, arguments, variables = words[0], words[1:], self._variables
        match name:
            case "[" | "[[" | "test":
                return conditions.evaluate(arguments[:-1] if name == "[" else arguments, patterns=name == "[[")
            case "false":
                return False
            case "exit":
                raise Exit
            case "exec" if arguments:
                self._start(words, line, environment, document)
                raise Exit
            case "source" | "." if arguments:
                self._source(words, line)
            case "cd" | "pushd" | "popd":
                self._change_folder(words, line)
            case "set" if re.search(r"(^| )(-[a-z]*a|-o allexport)", " ".join(arguments)):
                self._exports_all = True
            case "return" | "break" | "continue":
                raise Return
            case "eval":
                if arguments and unknown.blanked(arguments[0]) == "…":
                    variables.unread = "`eval $(…)`"
                return self._block(syntax.parse(" ".join(arguments), line))
            case "unset":
                variables.values |= {each: [] for each in arguments}
            case "shift":
                if ARGUMENTS in variables.values:
                    dropped = int(arguments[0]) if re.fullmatch(r"[0-9]{1,3}", "".join(arguments)) else 1
                    variables.set(ARGUMENTS, variables.values[ARGUMENTS][dropped:])
            case "read" | "mapfile" | "readarray" | "getopts":
                variables.forget(filter(str.isidentifier, arguments), "is read when the script runs")
            case "let":
                changed = re.findall(r"([A-Za-z_]\w*)\s*(?:[-+*/]?=(?!=)|\+\+|--)", " ".join(arguments))
                variables.forget(changed, "is worked out when the script runs")
            case _:
                self._start(words, line, environment, document)
        return True if name in _SUCCEED else None

    def _change_folder(self, words: list[str], line: int) -> None:
        self._record(words, line, {})
        if len(words) == 2 and words[1] != "-":
            self._variables.set(_FOLDER, [posixpath.join(self._files().folder, words[1])])
        else:
            self._variables.forget([_FOLDER], "is not known")

    def _source(self, words: list[str], line: int) -> None:
        name = wrappers.base_name(words[1])
        if _PROFILES.fullmatch(name):
            self._record(words, line, {})
            return
        document = self._scripts.get(name) or self._files().read(words[1], self._launchers)
        body = None
        if document and not document.text.startswith("\0"):
            with suppress(syntax.Malformed):
                body = syntax.parse(document.text)
        if body is None:
            self._record(words, line, {})
            self._may_have_set(name)
            return
        start, outer_name = len(self.commands), self._name
        self._name = name
        try:
            with self._flow.until(Return):
                self._block(body)
        finally:
            self._name = outer_name
        if name in self._scripts:  # its commands were counted when it was given
            del self.commands[start:]

    def _may_have_set(self, file: str) -> None:
        """Makes every variable unknown, but for those that were given before this script."""
        variables = self._variables
        variables.unread = file
        changed = [name for name, items in variables.values.items() if items != self._given.get(name)]
        variables.forget(filter(str.isidentifier, changed), may_be_set_by(file))

    def _record(self, words: list[str], line: int, environment: dict[str, str]) -> None:
        words = [*self._launchers, *words]
        flow = self._flow
        self.commands.append(Command(words, self.place(line), environment, self._files(), flow.route, flow.exits))

    def _start(self, words: list[str], line: int, environment: dict[str, str], document: Document | None) -> None:
        """Records a program, or reads the script that it is handed."""
        words = wrappers.with_entrypoint(words)
        inner = wrappers.inner_shell(words, [name for name in self._written if not name.endswith(_DATA_FILES)])
        if inner and inner.text is not None:
            document = Document(inner.text, line)
        elif inner and inner.file:
            document = self._written[inner.file]
        if not (inner and document):
            self._record(words, line, environment)
            return
        files = self._files()
        passed: dict[str, str] = {}
        with self._subshell({"HOME": ["~"], ARGUMENTS: inner.arguments, _FOLDER: [files.folder]}):
            for path in wrappers.values_of(inner.launchers, "--env-file"):
                if env_file := files.read(path):
                    passed |= env_file_values(env_file.text)
                else:
                    self._variables.unread = wrappers.base_name(path)
            passed |= wrappers.environment(inner.launchers, environment)
            for name, value in passed.items():
                self._variables.set(name, [value])
            self._exported, self._launchers = set(passed), [*self._launchers, *inner.launchers]
            self._block(syntax.parse(document.text, document.line))
