"""Parses a bash script into a syntax tree.

No library does this for us. bashlex has no arrays or arithmetic. tree-sitter-bash 0.25 silently takes `$A/$B/$C/d` for
two words, and joins the line after `a | b | c` to that pipe.
"""

import re
from typing import NamedTuple

from pipeline.importing.shell.syntax import (
    DECLARATION_BUILTINS,
    AndOrList,
    Assignment,
    Case,
    CommandGroup,
    FunctionDefinition,
    If,
    LiteralText,
    Loop,
    Node,
    Pipe,
    ShellSyntaxError,
    SimpleCommand,
    Word,
)
from pipeline.importing.shell.words import END_OF_TEXT, END_OF_WORD, PLACEHOLDER, WordParser

_END_OF_KEYWORD = r"(?![^\s;&|()<>])"
_END_OF_BLOCK = rf"\Z|\)|;;|;&|(?:then|elif|else|fi|do|done|esac|\}}){_END_OF_KEYWORD}"
_DO = "do(?!ne)"
_FUNCTION_HEADER = r"function\s+([\w:.-]+)(?:\s*\(\s*\))?|([\w:.-]+)[ \t]*\(\s*\)"
_ASSIGNMENT_START = r"([A-Za-z_]\w*)((?:\[[^]\n]*\])?\+?=)"
_REDIRECTION = rf"(?!{PLACEHOLDER})(\d*)(<<<|<<-?|&>>?|[<>]&|>>|>\||<>|[<>](?!\())"
_DECLARATION_WORDS = [(LiteralText(name),) for name in DECLARATION_BUILTINS]


def parse_script(text: str, first_line: int = 1) -> list[Node]:
    """Returns the script's top-level commands. Raises ShellSyntaxError if the text is not valid bash."""
    return _ScriptParser(text, first_line).parse_block(END_OF_TEXT, "")


def parse_template(text: str, first_line: int = 1) -> Word:
    """Returns the text as one word in which only expansions and their escapes are special, as in a here-document."""
    return _ScriptParser(text, first_line).parse_here_document()


class _PendingHereDocument(NamedTuple):
    """A `<<DELIMITER` whose text starts on the next line."""

    command: SimpleCommand
    delimiter: str  # the delimiter as written, with any quotes
    strips_tabs: bool


class _ScriptParser(WordParser):
    """A recursive descent parser. Each `_parse_` method returns the node at the position, and moves past it."""

    def __init__(self, text: str, first_line: int) -> None:
        super().__init__(text, first_line)
        self._pending_here_documents: list[_PendingHereDocument] = []

    def parse_block(self, closer: str, opener: str) -> list[Node]:
        start_line = self._line
        body = self._parse_statements()
        if self._take(closer):
            return body
        if self._peek(END_OF_TEXT):
            raise ShellSyntaxError(start_line, f"has `{opener}`, which is never closed")
        raise self._unexpected_token()

    def _take_keyword(self, pattern: str) -> re.Match[str] | None:
        """Returns the pattern's match and moves past it, or returns None unless it is the whole of the next word."""
        return self._take_token(f"(?:{pattern}){_END_OF_KEYWORD}")

    def _skip_newlines(self) -> None:
        """Moves past line ends, blank lines and comments, and reads any here-documents that start there."""
        while self._take_token("\n"):
            pending = self._pending_here_documents
            self._pending_here_documents = []
            for here_document in pending:
                self._read_here_document(here_document)

    def _parse_statements(self) -> list[Node]:
        """Returns the commands up to the end of the text or of a block, such as `fi`, and stops before that end."""
        body: list[Node] = []
        while True:
            self._skip_newlines()
            if self._peek(_END_OF_BLOCK):
                return body
            node = self._parse_and_or_list()
            if self._take_token("&"):
                node = CommandGroup([node], subshell=True)
            else:
                self._take_token(r";(?![;&])")
            body.append(node)

    def _parse_and_or_list(self) -> Node:
        """Returns `a && b || c`, or the only command if there is no operator."""
        first = self._parse_pipe()
        items = [("&&", first)]
        while operator := self._take_token(r"&&|\|\|"):
            self._skip_newlines()
            items.append((operator[0], self._parse_pipe()))
        return AndOrList(items) if len(items) > 1 else first

    def _parse_pipe(self) -> Node:
        """Returns `a | b` or `! a`, or the only command if there is no operator."""
        self._take_keyword(r"\$|time")  # a lone $ is a terminal's prompt, copied with the command
        negated = bool(self._take_keyword("!"))
        stages = [self._parse_command()]
        while self._take_token(r"\|(?!\|)&?"):
            self._skip_newlines()
            stages.append(self._parse_command())
        if negated or len(stages) > 1:
            return Pipe(stages, negated)
        return stages[0]

    def _parse_command(self) -> Node:
        """Returns a function definition, a simple command, or a compound command without its redirections."""
        header = self._take_token(_FUNCTION_HEADER)
        if header:
            self._skip_newlines()
            return FunctionDefinition(header[1] or header[2], self._parse_command())

        compound = self._parse_compound_command()
        if not compound:
            return self._parse_simple_command()
        ignored_redirections = SimpleCommand(self._line)
        while self._take_redirection(ignored_redirections):
            pass
        return compound

    def _parse_compound_command(self) -> Node | None:
        """Returns the command that starts with a keyword or a bracket, or None if there is neither."""
        if self._take(r"\(\((?=.*\)\))"):  # with no closing )) on the line, it is two subshells
            return SimpleCommand(self._line, words=[(LiteralText("let"),), self._parse_arithmetic()])
        if self._take(r"\("):
            return CommandGroup(self.parse_block(r"\)", "("), subshell=True)
        if self._take_keyword(r"\{"):
            return CommandGroup(self.parse_block(r"\}", "{"))
        if self._take_keyword("if"):
            return self._parse_if()
        if self._take_keyword("case"):
            return self._parse_case()
        if self._take_keyword("while|until"):
            condition = self.parse_block(_DO, "while")
            body = self.parse_block("done", "do")
            return Loop(condition + body)
        if self._take_keyword("for|select"):
            return self._parse_for()
        if self._take_keyword(r"\[\["):
            return self._parse_double_bracket_test()
        return None

    def _parse_if(self) -> If:
        """Returns the statement that follows `if` or `elif`."""
        condition = self.parse_block("then", "if")
        then = self.parse_block("(?=elif|else|fi)", "if")
        if self._take("elif"):
            return If(condition, then, [self._parse_if()])
        self._take("else")
        return If(condition, then, self.parse_block("fi", "if"))

    def _parse_case(self) -> Case:
        """Returns the statement that follows `case`."""
        subject = self._parse_word()
        self._skip_newlines()
        self._take_keyword("in")
        self._skip_newlines()

        branches = []
        while not self._take_keyword("esac"):
            self._take(r"\(")
            patterns = [self._parse_word()]
            while self._take_token(r"\|"):
                patterns.append(self._parse_word())
            self._take(r"\)")
            body = self.parse_block(r";;&?|;&|(?=esac)", "case")
            branches.append((patterns, body))
            self._skip_newlines()
        return Case(subject, branches)

    def _parse_for(self) -> Loop:
        """Returns the loop that follows `for` or `select`."""
        values: list[Word] = []
        if self._take_token(r"\(\("):
            variable = self._peek(r"\s*(\w+)")
            self._parse_arithmetic()
        else:
            variable = self._take(r"(\w+)")
            if self._take_keyword("in"):
                while word := self._parse_optional_word():
                    values.append(word)
        self._take_token(";")
        self.parse_block(_DO, "for")
        body = self.parse_block("done", "do")
        return Loop(body, variable[1] if variable else None, values)

    def _parse_double_bracket_test(self) -> SimpleCommand:
        """Returns the test that follows `[[`, as a command whose words include the operators."""
        test = SimpleCommand(self._line, words=[(LiteralText("[["),)])
        while not self._take_keyword(r"\]\]"):
            operator = self._take(r"[&|()<>\n]+")
            if operator:
                test.words.append((LiteralText(operator[0]),))
            else:
                test.words.append(self._parse_word())
        return test

    def _parse_simple_command(self) -> SimpleCommand:
        """Returns the assignments, words and redirections up to the next operator or line end."""
        command = SimpleCommand(self._line)
        start = self._position
        while True:
            if self._take_redirection(command):
                continue
            may_assign = not command.words or command.words[0] in _DECLARATION_WORDS
            if may_assign and (assignment := self._parse_assignment()):
                command.assignments.append(assignment)
            elif word := self._parse_optional_word():
                command.words.append(word)
            elif self._position == start or self._peek(r"\("):
                raise self._unexpected_token()
            else:
                return command

    def _parse_assignment(self) -> Assignment | None:
        """Returns `name=value` or `name=(values)`, or None if the next word is no assignment."""
        start = self._take(_ASSIGNMENT_START)
        if not start:
            return None
        name, operator = start.groups()
        if not self._take(r"\("):
            return Assignment(name, operator, self._parse_parts(END_OF_WORD))

        items = []
        self._skip_newlines()
        while not self._take(r"\)"):
            items.append(self._parse_word())
            self._skip_newlines()
        return Assignment(name, operator, items)

    def _take_redirection(self, command: SimpleCommand) -> bool:
        """Returns whether a redirection comes next, and if so moves past it.

        A here-string, a here-document or a redirection of standard output to a file is recorded in `command`.
        """
        redirection = self._take_token(_REDIRECTION)
        if not redirection:
            return False
        descriptor, operator = redirection.groups()
        target_start = self._position
        target = self._parse_word()

        if operator == "<<<":
            command.stdin = target
            command.stdin_line = self._line
        elif operator in ("<<", "<<-"):
            delimiter = self._text[target_start : self._position].strip()
            self._pending_here_documents.append(_PendingHereDocument(command, delimiter, strips_tabs=operator == "<<-"))
        elif operator in (">", ">>") and not descriptor:
            command.output_file = target
            command.appends = operator == ">>"
        return True

    def _read_here_document(self, pending: _PendingHereDocument) -> None:
        """Reads the lines up to the delimiter, and makes them the command's standard input."""
        start_line = self._line
        delimiter = re.sub(r"""['"\\]""", "", pending.delimiter)
        body = self._take(rf"(?ms)(.*?)^\t*{re.escape(delimiter)}[ \t]*$\n?")
        if not body:
            raise ShellSyntaxError(start_line - 1, "starts a here-document that never ends")

        text = body[1]
        if pending.strips_tabs:
            text = re.sub(r"(?m)^\t+", "", text)
        pending.command.stdin_line = start_line
        if delimiter == pending.delimiter:
            pending.command.stdin = parse_template(text, start_line)
        else:  # quotes in the delimiter turn expansion off
            pending.command.stdin = (LiteralText(text, quoted=True),)
