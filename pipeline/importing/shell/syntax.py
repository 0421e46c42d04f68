"""Bash's grammar: text in, a tree out.

No library does this for us. bashlex has no arrays or arithmetic, and tree-sitter-bash 0.25 reports no error where it
takes `$A/$B/$C/d` for two words, or joins the line after `a | b | c` to it.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass, field

from pipeline.importing.shell import unknown


@dataclass(frozen=True)
class Text:
    text: str
    quoted: bool = False


@dataclass(frozen=True)
class Parameter:
    name: str
    quoted: bool
    index: str = ""
    operator: str = ""  # as in ${name:-operand}
    operand: "Word" = ()


@dataclass(frozen=True)
class Arithmetic:
    expression: "Word"


@dataclass(frozen=True)
class Substitution:
    body: "list[Node]"


Word = tuple[Text | Parameter | Arithmetic | Substitution, ...]


@dataclass(frozen=True)
class Assignment:
    name: str
    operator: str  # = or +=, after any subscript
    value: Word | list[Word]  # a list for an array


@dataclass
class Simple:
    line: int
    assignments: list[Assignment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    document: Word | None = None  # its standard input
    document_line: int = 0
    output: Word | None = None  # the file that it writes
    appends: bool = False


@dataclass(frozen=True)
class Pipe:
    stages: "list[Node]"
    negated: bool


@dataclass(frozen=True)
class Chain:
    links: "list[tuple[str, Node]]"  # each after its && or ||


@dataclass(frozen=True)
class Group:
    body: "list[Node]"
    subshell: bool = False


@dataclass(frozen=True)
class If:
    condition: "list[Node]"
    then: "list[Node]"
    otherwise: "list[Node]"


@dataclass(frozen=True)
class Case:
    subject: Word
    branches: "list[tuple[list[Word], list[Node]]]"


@dataclass(frozen=True)
class Loop:
    body: "list[Node]"
    variable: str | None = None
    values: list[Word] = field(default_factory=list)


@dataclass(frozen=True)
class Function:
    name: str
    body: "Node"


Node = Simple | Pipe | Chain | Group | If | Case | Loop | Function

DECLARERS = ("export", "local", "declare", "typeset", "readonly")
_END = r"(?![^\s;&|()<>])"
_CONTINUATION = r"\\[ \t]*\n"  # a space after the backslash is invisible, and never meant
_BLANK = rf"(?:[ \t]|{_CONTINUATION})*(?:#.*)?"
_CLOSER = rf"\Z|\)|;;|;&|(?:then|elif|else|fi|do|done|esac|\}}){_END}"
_PLACEHOLDER = r"<[A-Za-z][\w./-]*(?: [\w./-]+)*>"
_WORD_END = rf"[ \t\n;&|()]|(?!{_PLACEHOLDER})[<>](?!\()|\Z"
_TYPOGRAPHIC = "[\u00a0\u200b\u2013\u2014\u2018\u2019\u201c\u201d\u202f]"


class Malformed(Exception):
    """The rest of a sentence that starts with the line."""

    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


def parse(text: str, first_line: int = 1) -> list[Node]:
    parser = _Parser(text, first_line)
    return parser.until(r"\Z", "")


def parse_template(text: str) -> Word:
    """Text in which only `$` and the backslash before one are special."""
    return _Parser(text, 1)._parts(r"\Z", "$`\\")


class _Parser:
    def __init__(self, text: str, first_line: int) -> None:
        self._text, self._at, self._first_line = text, 0, first_line
        self._line_ends = [match.start() for match in re.finditer("\n", text)]
        self._documents: list[tuple[Simple, str, bool]] = []  # to be read from the next line on

    @property
    def _line(self) -> int:
        return self._first_line + bisect_left(self._line_ends, self._at)

    def _sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self._text, self._at)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if match := self._sees(pattern):
            self._at = match.end()
        return match

    def _token(self, pattern: str) -> re.Match[str] | None:
        self._take(_BLANK)
        return self._take(pattern)

    def _keyword(self, pattern: str) -> re.Match[str] | None:
        return self._token(f"(?:{pattern}){_END}")

    def _skip_lines(self) -> None:
        while self._token("\n"):
            self._read_documents()

    def _unexpected(self) -> Malformed:
        found = self._sees(r"[a-z]{2,4}\b|\S")
        return Malformed(self._line, f"has an unexpected `{found[0]}`" if found else "ends in mid-command")

    def _statements(self) -> list[Node]:
        body: list[Node] = []
        while True:
            self._skip_lines()
            if self._sees(_CLOSER):
                return body
            node = self._chain()
            if self._token("&"):
                node = Group([node], subshell=True)
            else:
                self._token(r";(?![;&])")
            body.append(node)

    def until(self, closer: str, opener: str) -> list[Node]:
        line, body = self._line, self._statements()
        if self._take(closer):
            return body
        raise Malformed(line, f"has `{opener}`, which is never closed") if self._sees(r"\Z") else self._unexpected()

    def _chain(self) -> Node:
        links = [("&&", self._pipe())]
        while operator := self._token(r"&&|\|\|"):
            self._skip_lines()
            links.append((operator[0], self._pipe()))
        return Chain(links) if links[1:] else links[0][1]

    def _pipe(self) -> Node:
        self._keyword(r"\$|time")  # the first is a terminal's prompt, copied with the command
        negated, stages = bool(self._keyword("!")), [self._command()]
        while self._token(r"\|(?!\|)&?"):
            self._skip_lines()
            stages.append(self._command())
        return Pipe(stages, negated) if negated or stages[1:] else stages[0]

    def _command(self) -> Node:
        if name := self._token(r"function\s+([\w:.-]+)(?:\s*\(\s*\))?|([\w:.-]+)[ \t]*\(\s*\)"):
            self._skip_lines()
            return Function(name[1] or name[2], self._command())
        if not (compound := self._compound()):
            return self._simple()
        while self._redirection(Simple(self._line)):
            pass
        return compound

    def _compound(self) -> Node | None:
        if self._take(r"\(\((?=.*\)\))"):  # or else it is two subshells
            return Simple(self._line, words=[(Text("let"),), self._arithmetic()])
        if self._take(r"\("):
            return Group(self.until(r"\)", "("), subshell=True)
        if self._keyword(r"\{"):
            return Group(self.until(r"\}", "{"))
        if self._keyword("if"):
            return self._if()
        if self._keyword("case"):
            return self._case()
        if self._keyword("while|until"):
            return Loop(self.until("do(?!ne)", "while") + self.until("done", "do"))
        if self._keyword("for|select"):
            return self._for()
        if self._keyword(r"\[\["):
            test = Simple(self._line, words=[(Text("[["),)])
            while not self._keyword(r"\]\]"):
                operator = self._take(r"[&|()<>\n]+")
                test.words.append((Text(operator[0]),) if operator else self._needed_word())
            return test
        return None

    def _if(self) -> If:
        condition, then = self.until("then", "if"), self.until("(?=elif|else|fi)", "if")
        if self._take("elif"):
            return If(condition, then, [self._if()])
        self._take("else")
        return If(condition, then, self.until("fi", "if"))

    def _case(self) -> Case:
        case = Case(self._needed_word(), [])
        self._skip_lines()
        self._keyword("in")
        self._skip_lines()
        while not self._keyword("esac"):
            self._take(r"\(")
            patterns = [self._needed_word()]
            while self._token(r"\|"):
                patterns.append(self._needed_word())
            self._take(r"\)")
            case.branches.append((patterns, self.until(r";;&?|;&|(?=esac)", "case")))
            self._skip_lines()
        return case

    def _for(self) -> Loop:
        values: list[Word] = []
        if self._token(r"\(\("):
            variable = self._sees(r"\s*(\w+)")
            self._arithmetic()
        else:
            variable = self._take(r"(\w+)")
            if self._keyword("in"):
                while word := self._word():
                    values.append(word)
        self._token(";")
        self.until("do(?!ne)", "for")
        return Loop(self.until("done", "do"), variable[1] if variable else None, values)

    def _simple(self) -> Simple:
        command, start = Simple(self._line), self._at
        while True:
            if self._redirection(command):
                continue
            assigns = not command.words or command.words[0] in [(Text(name),) for name in DECLARERS]
            if assigns and (target := self._take(r"([A-Za-z_]\w*)((?:\[[^]\n]*\])?\+?=)")):
                value = self._array() if self._take(r"\(") else self._parts(_WORD_END)
                command.assignments.append(Assignment(target[1], target[2], value))
            elif word := self._word():
                command.words.append(word)
            elif self._at == start or self._sees(r"\("):
                raise self._unexpected()
            else:
                return command

    def _array(self) -> list[Word]:
        items = []
        self._skip_lines()
        while not self._take(r"\)"):
            items.append(self._needed_word())
            self._skip_lines()
        return items

    def _redirection(self, command: Simple) -> bool:
        if not (operator := self._token(rf"(?!{_PLACEHOLDER})(\d*)(<<<|<<-?|&>>?|[<>]&|>>|>\||<>|[<>](?!\())")):
            return False
        start, word = self._at, self._needed_word()
        if operator[2] == "<<<":
            command.document, command.document_line = word, self._line
        elif operator[2].startswith("<<"):
            self._documents.append((command, self._text[start : self._at].strip(), operator[2] == "<<-"))
        elif operator[0] in (">", ">>"):
            command.output, command.appends = word, operator[0] == ">>"
        return True

    def _read_documents(self) -> None:
        documents, self._documents = self._documents, []
        for command, delimiter, indented in documents:
            bare, line = re.sub(r"""['"\\]""", "", delimiter), self._line
            if not (body := self._take(rf"(?ms)(.*?)^\t*{re.escape(bare)}[ \t]*$\n?")):
                raise Malformed(line - 1, "starts a here-document that never ends")
            text = re.sub(r"(?m)^\t+", "", body[1]) if indented else body[1]
            command.document_line = line
            command.document = _Parser(text, line)._parts(r"\Z", "$`\\") if bare == delimiter else (Text(text, True),)

    def _word(self) -> Word:
        self._take(_BLANK)
        return self._parts(_WORD_END)

    def _needed_word(self) -> Word:
        if word := self._word():
            return word
        raise self._unexpected()

    def _parts(self, end: str, escapable: str | None = None) -> Word:
        """Up to `end`. Between double quotes a backslash escapes only the `escapable` characters."""
        parts: list[Text | Parameter | Arithmetic | Substitution] = []
        line, quoted = self._line, escapable is not None
        while not self._sees(end):
            if self._sees(r"\Z"):
                raise Malformed(line, "has a quote or bracket that is never closed")
            if self._take(r"\\\n" if quoted else _CONTINUATION):
                continue
            if expansion := self._expansion(quoted):
                parts.append(expansion)
            elif escape := self._take(rf"\\([{re.escape(escapable)}])" if escapable else r"\\(.|\Z)"):
                parts.append(Text(escape[1], True))
            elif not quoted and (special := self._unquoted()):
                parts += special
            elif plain := self._take(rf"(?s){unknown.PATTERN}|[\w=,.:]+|."):
                parts.append(Text(plain[0], quoted))
        return tuple(parts)

    def _unquoted(self) -> Word:
        """What is special only outside quotes."""
        if self._take(r'\$?"'):
            return (Text("", True), *self._closed('"', '$`"\\'))
        if single := self._take(r"'([^']*)'"):
            return (Text(single[1], True),)
        if ansi := self._take(r"(?s)\$'((?:[^'\\]|\\.)*)'"):
            return (
                Text(
                    re.sub(r"\\(?:[abfnrtv\\'\"]|x[0-7][\da-fA-F]|u[\da-cA-C][\da-fA-F]{3})", _unescape, ansi[1]), True
                ),
            )
        if self._sees("'"):
            raise Malformed(self._line, "has a quote that is never closed")
        if self._take(r"[<>]\("):
            return (Substitution(self.until(r"\)", "(")),)
        if placeholder := self._take(_PLACEHOLDER):
            return (Text(unknown.value(placeholder[0], "is a placeholder")),)
        if character := self._take(_TYPOGRAPHIC):
            return (
                Text(unknown.value(f"U+{ord(character[0]):04X}", "is not a plain space, dash or quote: retype it")),
            )
        return ()

    def _closed(self, closer: str, escapable: str | None) -> Word:
        parts = self._parts(closer, escapable)
        self._take(closer)
        return parts

    def _expansion(self, quoted: bool) -> Parameter | Arithmetic | Substitution | None:
        if not self._sees(r"[$`]"):
            return None
        line = self._line
        if self._take(r"\$\(\("):
            return Arithmetic(self._arithmetic())
        if self._take(r"\$\("):
            return Substitution(self.until(r"\)", "$("))
        if body := self._take(r"(?s)`((?:[^`\\]|\\.)*)`"):
            return Substitution(parse(re.sub(r"\\([$`\\])", r"\1", body[1]), line))
        if name := self._take(r"\$([A-Za-z_]\w*|[\d@*#?$!-])"):
            return Parameter(name[1], quoted)
        if head := self._take(r"\$\{([#!]?\w+|[@*#?$!-]?)(?:\[([^]]*)\])?(:?[-=+?]|##?|%%?|,,|\^\^|[^}]?)"):
            operand = self._closed(r"\}", None) if not quoted else self._quoted_operand()
            return Parameter(head[1], quoted, head[2] or "", head[3], operand)
        return None

    def _quoted_operand(self) -> Word:
        """In "${a:-"b c"}" the inner quotes are dropped, and a single quote is only a character."""
        parts = self._parts(r'["}]', '$`"\\}')
        while self._take('"'):
            parts += self._closed('"', '$`"\\') + self._parts(r'["}]', '$`"\\}')
        self._take(r"\}")
        return parts

    def _arithmetic(self) -> Word:
        parts: Word = ()
        depth = 0
        while True:
            parts += self._parts(r"[()]", "$")
            if not depth and self._take(r"\)\)"):
                return parts
            bracket = self._text[self._at]
            self._at += 1
            depth += 1 if bracket == "(" else -1
            parts += (Text(bracket, True),)


def _unescape(escape: re.Match[str]) -> str:
    return escape[0].encode().decode("unicode_escape").replace("\0", "")
