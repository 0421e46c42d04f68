"""Walks a script's tree. Where it cannot tell which way the script goes, it goes every way."""

import operator
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pipeline.errors import Refused
from pipeline.importing import wrappers
from pipeline.importing.shell import syntax, unknown
from pipeline.importing.shell.syntax import Node
from pipeline.importing.shell.variables import ARGUMENTS, Values, Variables

MAX_STEPS = 20_000

Status = bool | None  # whether a command succeeds, if that can be told
_SUCCEED = ("true", ":", "cd", "pushd", "popd", "mkdir", "echo", "set", "source", ".")
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNDECIDED = "depends on a condition"


@dataclass(frozen=True)
class Command:
    words: list[str]  # its launchers included, even those around a `bash -c` that holds it
    place: str
    environment: dict[str, str]


@dataclass(frozen=True)
class _Document:
    text: str
    line: int


class _Exit(Exception):
    pass


class _Return(Exception):
    pass


class Shell:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.functions: dict[str, Node] = {}
        self.called: set[str] = set()
        self._variables = Variables({}, self._substitute)
        self._exported: set[str] = set()
        self._locals: list[dict[str, list[str] | None]] = []  # for each call, the values to put back
        self._files: dict[str, _Document] = {}  # what the script writes with `cat`, and may then run
        self._piped: _Document | None = None
        self._launchers: list[str] = []
        self._name, self._steps = "", 0

    def read(self, text: str, name: str = "") -> None:
        """Variables carry over from one text to the next."""
        self._name = name
        try:
            with suppress(_Exit, _Return):
                self._block(syntax.parse(text))
        except syntax.Malformed as error:
            cause = f"The script cannot be read: {self._place(error.line)} {error.cause}"
            raise Refused(f"{cause}. Mend it, or give only the commands to import.") from None
        except RecursionError:
            raise Refused("The script calls or nests itself too deeply. Give only the commands to import.") from None

    def _place(self, line: int) -> str:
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
                if (holds := self._block(node.condition)) is not None:
                    return self._block(node.then if holds else node.otherwise)
                self._either(lambda: self._block(node.then), lambda: self._block(node.otherwise))
            case syntax.Case():
                self._case(self._variables.text(node.subject), node.branches)
            case syntax.Loop():
                self._loop(node)
            case syntax.Function():
                self.functions[node.name] = node.body
        return None

    def _chain(self, links: Sequence[tuple[str, Node]], status: Status) -> Status:
        for number, (joint, node) in enumerate(links):
            if status is None:
                rest = links[number:]
                self._either(lambda: self._chain(rest, joint == "&&"), lambda: None)  # noqa: B023
                break
            if status == (joint == "&&"):
                status = self._node(node)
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
        self._either(*(lambda body=body: self._block(body) for body in possible))

    def _either(self, *ways: Callable[..., object]) -> None:
        before, outcomes = self._variables.values, []
        for way in ways:
            self._variables.values = dict(before)
            with suppress(_Exit):
                with suppress(_Return):
                    way()
                outcomes.append(self._variables.values)
        if not outcomes:
            raise _Exit
        self._variables.merge(outcomes, _UNDECIDED)

    def _loop(self, loop: syntax.Loop) -> None:
        variables, why = self._variables, "changes in a loop"
        values = variables.fields(loop.values)
        if loop.variable and len(values) == 1 and not re.search(r"[\0*?{]", values[0]):
            variables.set(loop.variable, values)
            self._block(loop.body)
            return
        variables.forget(filter(None, [loop.variable]), why)
        # A rehearsal finds what the body changes, which no pass but the first could count on.
        before, found = dict(variables.values), len(self.commands)
        for _ in range(2):
            del self.commands[found:]
            with suppress(_Exit):
                self._either(lambda: self._block(loop.body))
            variables.merge([before, variables.values], why)

    @contextmanager
    def _subshell(self, values: Values | None = None) -> Iterator[None]:
        saved = self._variables.values, self._exported, self._launchers
        self._variables.values, self._exported = dict(saved[0] if values is None else values), set(saved[1])
        with suppress(_Exit, _Return):
            yield
        self._variables.values, self._exported, self._launchers = saved

    def _substitute(self, body: list[Node]) -> str:
        if not body:  # `# a comment` between continued lines
            return ""
        with self._subshell():
            self._block(body)
        return unknown.value("$(…)", "is a command's output")

    def _simple(self, command: syntax.Simple) -> Status:
        variables = self._variables
        words = variables.fields(command.words)
        if not words or words[0] in syntax.DECLARERS:
            self._declare(words, command.assignments)
            return True
        document, self._piped = self._piped, None
        if command.document is not None:
            document = _Document(variables.text(command.document), command.document_line)
        if words[0] in ("cat", "tee") and document:
            targets = words[1:] if words[0] == "tee" else variables.fields(filter(None, [command.output]))
            self._files |= {posixpath.basename(target): document for target in targets}
            self._piped = None if targets else document
            return True
        names = [assignment.name for assignment in command.assignments]
        with self._scope():
            self._declare(["local"], command.assignments)
            environment = {name: " ".join(variables.values.get(name, [])) for name in (*self._exported, *names)}
            if words[0] in self.functions:
                return self._call(words[0], words[1:])
        return self._run(words, command.line, environment, document)

    def _declare(self, words: Sequence[str], assignments: Sequence[syntax.Assignment]) -> None:
        names = [*words[1:], *(assignment.name for assignment in assignments)]
        if words and words[0] in ("local", "declare") and self._locals:
            self._locals[-1] = {name: self._variables.values.get(name) for name in names} | self._locals[-1]
        for assignment in assignments:
            self._variables.assign(assignment)
        if words and words[0] == "export":
            self._exported |= set(names)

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
        with suppress(_Return):
            self._node(self.functions[name])
        return None

    def _run(self, words: list[str], line: int, environment: dict[str, str], document: _Document | None) -> Status:
        name, arguments, variables = words[0], words[1:], self._variables
        match name:
            case "[" | "[[" | "test":
                return _test(arguments[:-1] if name == "[" else arguments, patterns=name == "[[")
            case "false":
                return False
            case "exit":
                raise _Exit
            case "return" | "break" | "continue":
                raise _Return
            case "eval":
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

    def _start(self, words: list[str], line: int, environment: dict[str, str], document: _Document | None) -> None:
        """Notes a program, or reads the script that it is handed."""
        inner = wrappers.inner_shell(words, self._files)
        if inner and inner.text is not None:
            document = _Document(inner.text, line)
        elif inner and inner.file:
            document = self._files[inner.file]
        if not (inner and document):
            self.commands.append(Command([*self._launchers, *words], self._place(line), environment))
            return
        passed = wrappers.environment(inner.launchers, environment)
        with self._subshell({"HOME": ["~"], ARGUMENTS: inner.arguments}):
            for name, value in passed.items():
                self._variables.set(name, [value])
            self._exported, self._launchers = set(passed), [*self._launchers, *inner.launchers]
            self._block(syntax.parse(document.text, document.line))


def _test(words: Sequence[str], patterns: bool) -> Status:
    if unknown.within("".join(words)):
        return None
    match words:
        case ["!", *rest]:
            return None if (holds := _test(rest, patterns)) is None else not holds
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            return (fnmatchcase(left, right) if patterns else left == right) == (sign != "!=")
        case [left, sign, right] if sign in _COMPARISONS and re.fullmatch(r"\d{1,18} \d{1,18}", f"{left} {right}"):
            return bool(_COMPARISONS[sign](int(left), int(right)))
    return None
