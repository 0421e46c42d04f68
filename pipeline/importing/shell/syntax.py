"""The nodes of a bash script's syntax tree."""

from dataclasses import dataclass, field

DECLARATION_BUILTINS = ("export", "local", "declare", "typeset", "readonly")


class ShellSyntaxError(Exception):
    """A script that is not valid bash. `cause` completes a sentence that starts with the line."""

    def __init__(self, line: int, cause: str) -> None:
        self.line = line
        self.cause = cause


@dataclass(frozen=True)
class LiteralText:
    """A part of a word that needs no expansion."""

    text: str
    quoted: bool = False


@dataclass(frozen=True)
class ParameterExpansion:
    """`$name`, or `${name[index]:-operand}` with any operator."""

    name: str
    quoted: bool
    index: str = ""
    operator: str = ""
    operand: "Word" = ()


@dataclass(frozen=True)
class ArithmeticExpansion:
    """`$((expression))`."""

    expression: "Word"


@dataclass(frozen=True)
class CommandSubstitution:
    """`$(body)`, the same in backticks, or the process substitution `<(body)`."""

    body: "list[Node]"


Expansion = ParameterExpansion | ArithmeticExpansion | CommandSubstitution
WordPart = LiteralText | Expansion
Word = tuple[WordPart, ...]


@dataclass(frozen=True)
class Assignment:
    """`name=value`, `name+=value` or `name[index]=value`."""

    name: str
    operator: str  # = or +=, after any subscript
    value: Word | list[Word]  # a list for an array


@dataclass
class SimpleCommand:
    """A program with its arguments, its assignments and the redirections that matter here."""

    line: int
    assignments: list[Assignment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    stdin: Word | None = None  # a here-document or a here-string
    stdin_line: int = 0  # the line on which `stdin` starts
    output_file: Word | None = None  # the target of > or >>
    appends: bool = False  # True for >>


@dataclass(frozen=True)
class Pipe:
    """`a | b`, or `! a`."""

    stages: "list[Node]"
    negated: bool


@dataclass(frozen=True)
class AndOrList:
    """`a && b || c`."""

    items: "list[tuple[str, Node]]"  # each command with the operator before it, which is && for the first


@dataclass(frozen=True)
class CommandGroup:
    """`{ body; }`, or `(body)`, which runs in a subshell."""

    body: "list[Node]"
    subshell: bool = False


@dataclass(frozen=True)
class If:
    """An `if` statement. An `elif` is another If in `otherwise`."""

    condition: "list[Node]"
    then: "list[Node]"
    otherwise: "list[Node]"


@dataclass(frozen=True)
class Case:
    """A `case` statement."""

    subject: Word
    branches: "list[tuple[list[Word], list[Node]]]"  # each branch's patterns and body


@dataclass(frozen=True)
class Loop:
    """A `for`, `select`, `while` or `until` loop. The condition of the last two is part of `body`."""

    body: "list[Node]"
    variable: str | None = None
    values: list[Word] = field(default_factory=list)


@dataclass(frozen=True)
class FunctionDefinition:
    """`name() { body; }`."""

    name: str
    body: "Node"


Node = SimpleCommand | Pipe | AndOrList | CommandGroup | If | Case | Loop | FunctionDefinition
