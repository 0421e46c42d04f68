"""A shell's variables, and what words expand to with them. Our own environment is never consulted."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from pipeline.importing.shell import unknown
from pipeline.importing.shell.syntax import Arithmetic, Assignment, Node, Parameter, Substitution, Text, Word
from pipeline.redaction import is_secret_name

ARGUMENTS = "@"
MAX_VALUE_LENGTH = 100_000  # a few lines can double a value until memory runs out
Values = dict[str, list[str]]  # a scalar is a list of one, and an unset variable an empty list

_FIELD = re.compile(rf"(?:{unknown.PATTERN}|[^ \t\n\0])+|[ \t\n]+")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b > 0 else -1),
}


class Variables:
    def __init__(self, values: Mapping[str, list[str]], substitute: Callable[[list[Node]], str]) -> None:
        self.values: Values = {"HOME": ["~"], **values}
        self.unread: str | None = None  # a file that may have set any variable, and could not be read
        self._substitute = substitute

    def assign(self, assignment: Assignment) -> None:
        name, value = assignment.name, assignment.value
        items = self.fields(value) if isinstance(value, list) else [self.text(value)]
        if assignment.operator == "+=":
            before = self.values.get(name, [])
            items = before + items if isinstance(value, list) else ["".join(before[:1] + items)]
        elif assignment.operator != "=":
            items = [unknown.value(f"${name}", "is set item by item")]
        self.set(name, items)

    def set(self, name: str, items: list[str]) -> None:
        if sum(len(item) + 1 for item in items) > MAX_VALUE_LENGTH:
            self.forget([name], f"is longer than {MAX_VALUE_LENGTH:,} characters")
        else:
            self.values[name] = [guarded(name, item) for item in items]

    def forget(self, names: Iterable[str], why: str) -> None:
        self.values |= {name: [unknown.value(f"${name}", why)] for name in names}

    def environment(self, names: Iterable[str]) -> dict[str, str]:
        return {name: " ".join(self.values.get(name, [])) for name in names}

    def merge(self, outcomes: Sequence[Values], why: str) -> None:
        """Keeps what all of them agree on."""
        self.values = dict(outcomes[0])
        names = {name for outcome in outcomes for name in outcome}
        self.forget([name for name in names if any(o.get(name) != outcomes[0].get(name) for o in outcomes)], why)

    def fields(self, words: Iterable[Word]) -> list[str]:
        """As a command's arguments: what is not quoted is split at spaces."""
        fields: list[list[str]] = []
        for word in words:
            fields.append([])
            for piece in self._pieces(word):
                if piece is None:
                    fields.append([])
                else:
                    fields[-1].append(piece)
            if word[1:] and fields[-1] == [""] and isinstance(word[1], Parameter) and _is_list(word[1]):
                fields.pop()  # "${EMPTY[@]}" is no argument
        return ["".join(field) for field in fields if field]

    def text(self, word: Word) -> str:
        return "".join(" ".join(self._items(part)) for part in word)

    def _pieces(self, word: Word) -> Iterable[str | None]:
        """With None between fields."""
        for part in word:
            if not isinstance(part, Parameter):
                yield from filter(lambda item: item or isinstance(part, Text), self._items(part))
            elif not part.quoted and (operand := self._operand_used(part)) is not None:
                for inner in operand:
                    spaces = isinstance(inner, Text) and not inner.quoted and inner.text.isspace()
                    yield from [None] if spaces else self._pieces((inner,))
            else:
                for number, item in enumerate(self._items(part)):
                    yield from [None] * bool(number)
                    if part.quoted:
                        yield item
                    else:
                        yield from (None if piece.isspace() else piece for piece in _FIELD.findall(item))

    def _items(self, part: Text | Parameter | Arithmetic | Substitution) -> list[str]:
        match part:
            case Text():
                return [part.text]
            case Substitution():
                return [self._substitute(part.body)]
            case Arithmetic():
                return [self._calculated(self.text(part.expression))]
        return self._parameter(part)

    def _lookup(self, parameter: Parameter) -> list[str] | None:
        name, index = parameter.name, parameter.index or "0"
        if name.isdigit() and int(name):
            name, index = ARGUMENTS, str(int(name) - 1)
        elif name in ("@", "*"):
            name, index = ARGUMENTS, name
        items = self.values.get(name)
        if items is None and self.unread and name.isidentifier():
            return [unknown.value(f"${name}", may_be_set_by(self.unread))]
        if items is None or index == "@":
            return items
        if index == "*":
            return [" ".join(items)]
        if not index.isdigit():
            return [unknown.value(f"${name}", "is indexed by a variable")]
        # An unknown item may stand for any number of them.
        return items[int(index) : int(index) + 1] or [item for item in items[-1:] if unknown.within(item)]

    def _is_set(self, parameter: Parameter) -> bool:
        items = self._lookup(parameter) or []
        return any(items) if parameter.operator.startswith(":") else bool(items)

    def _operand_used(self, parameter: Parameter) -> Word | None:
        """What `${a:-b}` or `${a:+b}` gives in place of the variable, if anything."""
        kind = parameter.operator.lstrip(":")
        if kind == "-" and not self._is_set(parameter):
            name, operand = parameter.name, parameter.operand
            return (Text(guarded(name, self.text(operand))),) if is_secret_name(name) else operand
        if kind == "+" and (items := self._lookup(parameter)) is not None and not unknown.within("".join(items)):
            return parameter.operand if self._is_set(parameter) else ()
        return None

    def _parameter(self, parameter: Parameter) -> list[str]:
        name, kind = parameter.name, parameter.operator
        if (operand := self._operand_used(parameter)) is not None:
            return [self.text(operand)]
        if kind in ("=", ":=") and not self._is_set(parameter):
            self.set(name, [self.text(parameter.operand)])
        if (items := self._lookup(parameter)) is None:
            return [unknown.value(f"${name}", "is not set in the script")]
        if not kind or kind.lstrip(":") in ("-", "=", "+", "?"):
            return items
        return [_edited(item, kind, self.text(parameter.operand), name) for item in items]

    def _calculated(self, expression: str) -> str:
        def value(node: ast.expr) -> int:
            match node:
                case ast.Constant(int(number)):
                    return number
                case ast.Name(name):
                    return int(self.values[name][0])
                case ast.BinOp(left, sign, right):
                    return _OPERATORS[type(sign)](value(left), value(right))
            raise ValueError

        try:
            return str(value(ast.parse(expression.strip(), mode="eval").body))
        except (ValueError, LookupError, SyntaxError, ZeroDivisionError):
            return unknown.value("$((…))", "cannot be worked out")


def may_be_set_by(file: str) -> str:
    return f"may be set by {file}, which cannot be read"


def guarded(name: str, text: str) -> str:
    """A secret is unknown from the start, so nothing can print it. MAX_TOKEN=512 is none."""
    return unknown.value(f"${name}", "is a secret") if is_secret_name(name) and text.strip("0123456789") else text


def _is_list(parameter: Parameter) -> bool:
    return "@" in (parameter.name, parameter.index)


def _edited(text: str, kind: str, pattern: str, name: str) -> str:
    if unknown.within(text + pattern) or kind not in ("#", "##", "%", "%%", ",,", "^^") or len(text) > 4096:
        return unknown.value(f"${{{name}{kind}…}}", "cannot be worked out")
    if kind in (",,", "^^"):
        return text.lower() if kind == ",," else text.upper()
    cuts = [(text[:at], text[at:]) for at in range(len(text) + 1)]
    if kind.startswith("%"):
        cuts = [(tail, head) for head, tail in reversed(cuts)]
    kept = [rest for cut, rest in cuts if fnmatchcase(cut, pattern)]
    return kept[-1 if len(kind) == 2 else 0] if kept else text
