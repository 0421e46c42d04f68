"""A simulated shell's variables, and the expansion of words with them. Our own environment is never read."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from pipeline.importing.shell import unknown
from pipeline.importing.shell.syntax import (
    ArithmeticExpansion,
    Assignment,
    CommandSubstitution,
    LiteralText,
    Node,
    ParameterExpansion,
    Word,
    WordPart,
)
from pipeline.redaction import is_secret_name

ARGUMENTS = "@"  # the variable that holds $1, $2 and so on
MAX_VALUE_LENGTH = 100_000  # a few lines can double a value until memory runs out
Values = dict[str, list[str]]  # a scalar is a list of one item, and a variable that was unset is an empty list

_MAX_EDITED_LENGTH = 4096  # removing a prefix or a suffix takes quadratic time
_FIELD_OR_SPACES = re.compile(rf"(?:{unknown.PATTERN}|[^ \t\n\0])+|[ \t\n]+")


class Variables:
    """The variables of a shell. `substitute` simulates the commands of a `$(...)`, and returns their output."""

    def __init__(self, substitute: Callable[[list[Node]], str]) -> None:
        self.values: Values = {"HOME": ["~"]}
        self.unread_file: str | None = None  # a file that could not be read, and so may have set any variable
        self._substitute = substitute

    def assign(self, assignment: Assignment) -> None:
        """Expands an assignment's value, and sets or extends its variable. `name[i]=` makes the variable unknown."""
        name = assignment.name
        if isinstance(assignment.value, list):
            items = self.expand_to_fields(assignment.value)
        else:
            items = [self.expand_to_text(assignment.value)]

        if assignment.operator == "+=":
            old_items = self.values.get(name, [])
            is_array = isinstance(assignment.value, list)
            items = old_items + items if is_array else ["".join(old_items[:1] + items)]
        elif assignment.operator != "=":
            items = [unknown.marker(f"${name}", "is set item by item")]
        self.set(name, items)

    def set(self, name: str, items: list[str]) -> None:
        """Sets a variable. A secret or a very long value becomes unknown."""
        if sum(len(item) + 1 for item in items) > MAX_VALUE_LENGTH:
            self.forget([name], f"is longer than {MAX_VALUE_LENGTH:,} characters")
        else:
            self.values[name] = [hide_if_secret(name, item) for item in items]

    def forget(self, names: Iterable[str], reason: str) -> None:
        """Makes these variables unknown. `reason` completes a sentence about each, as "changes in a loop" does."""
        self.values |= {name: [unknown.marker(f"${name}", reason)] for name in names}

    def as_environment(self, names: Iterable[str]) -> dict[str, str]:
        """Returns these variables as a program's environment, with arrays joined by spaces and unset ones empty."""
        return {name: " ".join(self.values.get(name, [])) for name in names}

    def merge(self, outcomes: Sequence[Values], reason: str) -> None:
        """Replaces the variables with those of the outcomes. One on which they differ becomes unknown, for `reason`."""
        first = outcomes[0]
        names = {name for outcome in outcomes for name in outcome}
        differing = [name for name in names if any(outcome.get(name) != first.get(name) for outcome in outcomes)]
        self.values = dict(first)
        self.forget(differing, reason)

    def expand_to_fields(self, words: Iterable[Word]) -> list[str]:
        """Returns the arguments that the words expand to. An unquoted value is split at whitespace."""
        fields: list[list[str]] = []
        for word in words:
            fields.append([])
            for piece in self._expand_to_pieces(word):
                if piece is None:
                    fields.append([])
                else:
                    fields[-1].append(piece)
            # "${EMPTY[@]}" gives no argument. The word's first part is the empty text of its opening quote.
            if fields[-1] == [""] and len(word) > 1 and _expands_to_list(word[1]):
                fields.pop()
        return ["".join(pieces) for pieces in fields if pieces]

    def expand_to_text(self, word: Word) -> str:
        """Returns what the word expands to where nothing is split, as in an assignment."""
        return "".join(" ".join(self._expand_part(part)) for part in word)

    def _expand_to_pieces(self, word: Word) -> Iterator[str | None]:
        """Yields the pieces of text that a word expands to, with None wherever a new argument starts."""
        for part in word:
            if isinstance(part, LiteralText):
                yield part.text
            elif not isinstance(part, ParameterExpansion):
                yield from filter(None, self._expand_part(part))
            elif not part.quoted and (operand := self._replacement_operand(part)) is not None:
                yield from self._split_operand(operand)
            else:
                yield from self._split_parameter(part)

    def _split_operand(self, operand: Word) -> Iterator[str | None]:
        """Yields the pieces of the operand in an unquoted `${name:-a b}`, with None for each unquoted space."""
        for part in operand:
            if isinstance(part, LiteralText) and not part.quoted and part.text.isspace():
                yield None
            else:
                yield from self._expand_to_pieces((part,))

    def _split_parameter(self, parameter: ParameterExpansion) -> Iterator[str | None]:
        """Yields the pieces of a variable's value, with None between its items and for unquoted whitespace."""
        for index, item in enumerate(self._expand_parameter(parameter)):
            if index > 0:
                yield None
            if parameter.quoted:
                yield item
                continue
            for piece in _FIELD_OR_SPACES.findall(item):
                yield None if piece.isspace() else piece

    def _expand_part(self, part: WordPart) -> list[str]:
        """Returns the items that a part of a word expands to: one, except for an array or a variable that was unset."""
        match part:
            case LiteralText():
                return [part.text]
            case CommandSubstitution():
                return [self._substitute(part.body)]
            case ArithmeticExpansion():
                return [self._calculate(self.expand_to_text(part.expression))]
        return self._expand_parameter(part)

    def _expand_parameter(self, parameter: ParameterExpansion) -> list[str]:
        """Returns the items of a variable, after the expansion's operator has been applied.

        `${a:=b}` also sets the variable. A variable that the script never sets gives an unknown value.
        """
        operand = self._replacement_operand(parameter)
        if operand is not None:
            return [self.expand_to_text(operand)]
        if parameter.operator in ("=", ":=") and not self._is_set(parameter):
            self.set(parameter.name, [self.expand_to_text(parameter.operand)])

        items = self._look_up(parameter)
        if items is None:
            return [unknown.marker(f"${parameter.name}", "is not set in the script")]
        if not parameter.operator or parameter.operator.lstrip(":") in ("-", "=", "+", "?"):
            return items
        return [_edit_value(item, parameter, self.expand_to_text(parameter.operand)) for item in items]

    def _look_up(self, parameter: ParameterExpansion) -> list[str] | None:
        """Returns the items that the name and index select, or None if the script never sets the variable.

        If a file that could not be read may have set the variable, returns an unknown item instead of None.
        """
        name = parameter.name
        index = parameter.index or "0"
        if name.isdecimal() and int(name) > 0:
            index = str(int(name) - 1)
            name = ARGUMENTS
        elif name in ("@", "*"):
            index = name
            name = ARGUMENTS

        items = self.values.get(name)
        if items is None and self.unread_file and name.isidentifier():
            return [unknown.marker(f"${name}", unread_file_reason(self.unread_file))]
        if items is None or index == "@":
            return items
        if index == "*":
            return [" ".join(items)]
        if not index.isdecimal():
            return [unknown.marker(f"${name}", "is indexed by a variable")]
        if int(index) < len(items):
            return [items[int(index)]]
        # An unknown last item may stand for any number of items.
        return [item for item in items[-1:] if unknown.is_in(item)]

    def _is_set(self, parameter: ParameterExpansion) -> bool:
        """Returns whether the variable is set. For an operator with a colon, an empty value counts as unset."""
        items = self._look_up(parameter) or []
        if parameter.operator.startswith(":"):
            return any(items)
        return bool(items)

    def _replacement_operand(self, parameter: ParameterExpansion) -> Word | None:
        """Returns the word that `${a:-b}` or `${a:+b}` gives in place of the variable.

        Returns None if the variable's own value applies or is unknown, and for any other operator.
        """
        kind = parameter.operator.lstrip(":")
        if kind == "-" and not self._is_set(parameter):
            if is_secret_name(parameter.name):
                default = self.expand_to_text(parameter.operand)
                return (LiteralText(hide_if_secret(parameter.name, default)),)
            return parameter.operand
        if kind == "+":
            items = self._look_up(parameter)
            if items is not None and not unknown.is_in("".join(items)):
                return parameter.operand if self._is_set(parameter) else ()
        return None

    def _calculate(self, expression: str) -> str:
        """Returns the value of an expression of integers, variables and + - * /, or an unknown marker for any other."""
        try:
            tree = ast.parse(expression.strip(), mode="eval")
            return str(self._evaluate(tree.body))
        except (ValueError, LookupError, SyntaxError, ZeroDivisionError):
            return unknown.marker("$((…))", "cannot be evaluated")

    def _evaluate(self, node: ast.expr) -> int:
        """Returns the value of a node of an arithmetic expression. Raises ValueError or LookupError if unsupported."""
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return int(self.values[name][0])
            case ast.BinOp(left, sign, right):
                return _ARITHMETIC[type(sign)](self._evaluate(left), self._evaluate(right))
        raise ValueError


def unread_file_reason(file: str) -> str:
    """Returns why a variable is unknown after the script has sourced a file that cannot be read."""
    return f"may be set by {file}, which cannot be read"


def hide_if_secret(name: str, value: str) -> str:
    """Returns the value, or an unknown marker if the variable holds a secret, so that nothing can print it.

    A number, as in MAX_TOKEN=512, is no secret.
    """
    if is_secret_name(name) and value.strip("0123456789"):
        return unknown.marker(f"${name}", "is a secret")
    return value


def _divide_toward_zero(dividend: int, divisor: int) -> int:
    quotient = abs(dividend) // abs(divisor)
    return quotient if dividend * divisor > 0 else -quotient


_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide_toward_zero,
}


def _expands_to_list(part: WordPart) -> bool:
    """Returns whether the part is `$@` or `${name[@]}`."""
    return isinstance(part, ParameterExpansion) and "@" in (part.name, part.index)


def _edit_value(value: str, parameter: ParameterExpansion, pattern: str) -> str:
    """Returns the value without a prefix (`#`, `##`) or a suffix (`%`, `%%`), or in another case (`,,`, `^^`).

    Returns an unknown marker for any other operator, and for a value that is unknown or very long.
    """
    kind = parameter.operator
    is_supported = kind in ("#", "##", "%", "%%", ",,", "^^")
    if not is_supported or unknown.is_in(value + pattern) or len(value) > _MAX_EDITED_LENGTH:
        return unknown.marker(f"${{{parameter.name}{kind}…}}", "cannot be evaluated")
    if kind == ",,":
        return value.lower()
    if kind == "^^":
        return value.upper()

    cuts = range(len(value) + 1)
    if kind.startswith("#"):
        remainders = [value[cut:] for cut in cuts if fnmatchcase(value[:cut], pattern)]
    else:
        remainders = [value[:cut] for cut in cuts if fnmatchcase(value[cut:], pattern)]
    if kind in ("##", "%%"):  # these remove the longest match
        return min(remainders, key=len, default=value)
    return max(remainders, key=len, default=value)
