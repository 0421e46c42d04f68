"""Parses bash's words: quotes, escapes and expansions. parser.py builds commands from them."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left

from pipeline.importing.shell import unknown
from pipeline.importing.shell.syntax import (
    ArithmeticExpansion,
    CommandSubstitution,
    Expansion,
    LiteralText,
    Node,
    ParameterExpansion,
    ShellSyntaxError,
    Word,
    WordPart,
)

END_OF_TEXT = r"\Z"
PLACEHOLDER = r"<[A-Za-z][\w./-]*(?: [\w./-]+)*>"  # such as <model dir>, in a command copied from documentation
END_OF_WORD = rf"[ \t\n;&|()]|(?!{PLACEHOLDER})[<>](?!\()|\Z"

_LINE_CONTINUATION = r"\\[ \t]*\n"  # a space after the backslash is invisible, and never meant
_BLANKS_AND_COMMENT = rf"(?:[ \t]|{_LINE_CONTINUATION})*(?:#.*)?"
_TYPOGRAPHIC_CHAR = "[\u00a0\u200b\u2013\u2014\u2018\u2019\u201c\u201d\u202f]"
_ANSI_C_ESCAPE = r"\\(?:[abfnrtv\\'\"]|x[0-7][\da-fA-F]|u[\da-cA-C][\da-fA-F]{3})"
# The start of `${name[index]:-operand}`. The groups are the name, the index and the operator.
_BRACED_PARAMETER_START = r"\$\{([#!]?\w+|[@*#?$!-]?)(?:\[([^]]*)\])?(:?[-=+?]|##?|%%?|,,|\^\^|[^}]?)"

# The characters that a backslash escapes, in each place where it does not escape them all.
_ESCAPABLE_IN_DOUBLE_QUOTES = '$`"\\'
_ESCAPABLE_IN_QUOTED_OPERAND = '$`"\\}'
_ESCAPABLE_IN_HERE_DOCUMENT = "$`\\"
_ESCAPABLE_IN_ARITHMETIC = "$"


class WordParser(ABC):
    """Parses words from a position in a script. A word may hold commands, which a subclass parses."""

    def __init__(self, text: str, first_line: int) -> None:
        self._text = text
        self._position = 0
        self._first_line = first_line
        self._newline_positions = [match.start() for match in re.finditer("\n", text)]

    @abstractmethod
    def parse_block(self, closer: str, opener: str) -> list[Node]:
        """Returns the commands up to the pattern `closer`, and moves past it. `opener` names the block in errors."""

    def parse_here_document(self) -> Word:
        """Returns the rest of the text as one word, in which only expansions and their escapes are special."""
        return self._parse_parts(END_OF_TEXT, _ESCAPABLE_IN_HERE_DOCUMENT)

    @property
    def _line(self) -> int:
        """Returns the script's line number at the position."""
        return self._first_line + bisect_left(self._newline_positions, self._position)

    def _peek(self, pattern: str) -> re.Match[str] | None:
        """Returns the pattern's match at the position, or None, without moving."""
        return re.compile(pattern).match(self._text, self._position)

    def _take(self, pattern: str) -> re.Match[str] | None:
        """Returns the pattern's match at the position and moves past it. With no match, returns None and stays."""
        match = self._peek(pattern)
        if match:
            self._position = match.end()
        return match

    def _take_token(self, pattern: str) -> re.Match[str] | None:
        """Skips any blanks and comment, and then returns what `_take` does. They stay skipped even with no match."""
        self._take(_BLANKS_AND_COMMENT)
        return self._take(pattern)

    def _unexpected_token(self) -> ShellSyntaxError:
        """Returns the error for the keyword or character at the position."""
        token = self._peek(r"[a-z]{2,4}\b|\S")
        if token:
            return ShellSyntaxError(self._line, f"has an unexpected `{token[0]}`")
        return ShellSyntaxError(self._line, "ends in the middle of a command")

    def _parse_optional_word(self) -> Word:
        """Returns the next word on the line, which is empty if there is none."""
        self._take(_BLANKS_AND_COMMENT)
        return self._parse_parts(END_OF_WORD)

    def _parse_word(self) -> Word:
        """Returns the next word on the line. Raises ShellSyntaxError if there is none."""
        word = self._parse_optional_word()
        if not word:
            raise self._unexpected_token()
        return word

    def _parse_parts(self, end: str, escapable: str | None = None) -> Word:
        """Returns the parts up to the pattern `end`, and stops before it. Raises ShellSyntaxError if `end` never comes.

        With `escapable`, the text counts as quoted, and a backslash escapes only those characters.
        """
        if escapable is None:
            quoted = False
            continuation = _LINE_CONTINUATION
            escape_pattern = r"\\(.|\Z)"
        else:
            quoted = True
            continuation = r"\\\n"
            escape_pattern = rf"\\([{re.escape(escapable)}])"

        parts: list[WordPart] = []
        start_line = self._line
        while not self._peek(end):
            if self._peek(END_OF_TEXT):
                raise ShellSyntaxError(start_line, "has a quote or bracket that is never closed")
            if self._take(continuation):
                continue
            if expansion := self._parse_expansion(quoted):
                parts.append(expansion)
            elif escape := self._take(escape_pattern):
                parts.append(LiteralText(escape[1], quoted=True))
            elif not quoted and (special := self._parse_special_outside_quotes()):
                parts += special
            elif plain := self._take(rf"(?s){unknown.PATTERN}|[\w=,.:]+|."):
                parts.append(LiteralText(plain[0], quoted))
        return tuple(parts)

    def _parse_through(self, closer: str, escapable: str | None) -> Word:
        """Returns the parts up to the pattern `closer`, and moves past it."""
        parts = self._parse_parts(closer, escapable)
        self._take(closer)
        return parts

    def _parse_special_outside_quotes(self) -> Word:
        """Returns the parts of the quoted string or process substitution at the position, or () if none is there.

        A <placeholder> or a typographic character, as pasted from documentation, gives an unknown value.
        """
        if self._take(r'\$?"'):
            empty = LiteralText("", quoted=True)  # so that "" is an argument
            return (empty, *self._parse_through('"', _ESCAPABLE_IN_DOUBLE_QUOTES))
        if single_quoted := self._take(r"'([^']*)'"):
            return (LiteralText(single_quoted[1], quoted=True),)
        if ansi_c_quoted := self._take(r"(?s)\$'((?:[^'\\]|\\.)*)'"):
            text = re.sub(_ANSI_C_ESCAPE, _decode_escape, ansi_c_quoted[1])
            return (LiteralText(text, quoted=True),)
        if self._peek("'"):
            raise ShellSyntaxError(self._line, "has a quote that is never closed")
        if self._take(r"[<>]\("):
            return (CommandSubstitution(self.parse_block(r"\)", "(")),)
        if placeholder := self._take(PLACEHOLDER):
            return (LiteralText(unknown.marker(placeholder[0], "is a placeholder")),)
        if char := self._take(_TYPOGRAPHIC_CHAR):
            code_point = f"U+{ord(char[0]):04X}"
            return (LiteralText(unknown.marker(code_point, "is not a plain space, dash or quote: retype it")),)
        return ()

    def _parse_expansion(self, quoted: bool) -> Expansion | None:
        """Returns the expansion that starts with the `$` or backtick at the position, or None if there is none."""
        if not self._peek(r"[$`]"):
            return None
        start_line = self._line
        if self._take(r"\$\(\("):
            return ArithmeticExpansion(self._parse_arithmetic())
        if self._take(r"\$\("):
            return CommandSubstitution(self.parse_block(r"\)", "$("))
        if in_backticks := self._take(r"(?s)`((?:[^`\\]|\\.)*)`"):
            commands = re.sub(r"\\([$`\\])", r"\1", in_backticks[1])
            inner_parser = type(self)(commands, start_line)
            return CommandSubstitution(inner_parser.parse_block(END_OF_TEXT, ""))
        if bare := self._take(r"\$([A-Za-z_]\w*|[\d@*#?$!-])"):
            return ParameterExpansion(bare[1], quoted)
        if braced := self._take(_BRACED_PARAMETER_START):
            name, index, operator = braced.groups(default="")
            return ParameterExpansion(name, quoted, index, operator, self._parse_operand(quoted))
        return None

    def _parse_operand(self, quoted: bool) -> Word:
        """Returns the operand of `${name:-operand}`, and moves past the closing brace."""
        if not quoted:
            return self._parse_through(r"\}", escapable=None)

        # In "${a:-"b c"}" the inner double quotes are dropped, and a single quote is an ordinary character.
        parts = self._parse_parts(r'["}]', _ESCAPABLE_IN_QUOTED_OPERAND)
        while self._take('"'):
            parts += self._parse_through('"', _ESCAPABLE_IN_DOUBLE_QUOTES)
            parts += self._parse_parts(r'["}]', _ESCAPABLE_IN_QUOTED_OPERAND)
        self._take(r"\}")
        return parts

    def _parse_arithmetic(self) -> Word:
        """Returns the expression that follows `((`, and moves past the matching `))`."""
        parts: Word = ()
        depth = 0
        while True:
            parts += self._parse_parts(r"[()]", _ESCAPABLE_IN_ARITHMETIC)
            if depth == 0 and self._take(r"\)\)"):
                return parts
            bracket = self._text[self._position]
            self._position += 1
            depth += 1 if bracket == "(" else -1
            parts += (LiteralText(bracket, quoted=True),)


def _decode_escape(escape: re.Match[str]) -> str:
    """Returns the character for an escape in `$'...'`. A NUL is dropped, since it would mark text as unknown."""
    return escape[0].encode().decode("unicode_escape").replace(unknown.DELIMITER, "")
