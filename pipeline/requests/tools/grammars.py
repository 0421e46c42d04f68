"""Builds the Lark grammar that constrains an output to tool calls, to structured content or to either.

Reasoning may come first, and is not constrained.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from pipeline.requests.tools.formats import HARMONY_CHANNELS, LLAMA, MARKER, OutputFormat, ToolCallFormat
from pipeline.runtime.constraints import json_rule

Schema = dict[str, Any]
_ANY_TEXT = "/(?s:.*)/"
_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] |.')


class GrammarBuilder:
    """Builds one request's grammar. Each private method returns a Lark expression, and defines the rules it uses."""

    def __init__(self, output_format: OutputFormat, special_ids: Mapping[str, int], *, may_reason: bool) -> None:
        """Takes the ids of the special tokens by their text. `may_reason` lets the output open its own reasoning."""
        self._format = output_format
        self._special_ids = special_ids
        self._may_reason = may_reason
        self._name_by_definition: dict[str, str] = {}  # a definition is the part of a rule's line after its name

    def build(self, tools: Mapping[str, Schema], content: Schema | str | None, *, must_call: bool) -> str:
        """Returns the grammar as JSON for llguidance.

        `tools` has the schema of each tool's arguments by name. `content` is a schema, a Lark grammar, or None for
        free text.
        """
        alternatives = []
        if self._format.tool_calls:
            allows_free_text = not must_call and content is None
            alternatives.append(self._tool_calls(self._format.tool_calls, tools, after_text=allows_free_text))
        if not must_call:
            header = ""
            if self._format.reasoning == HARMONY_CHANNELS:
                header = self._literal("<|channel|>final<|message|>")
            alternatives.append(f"{header} {self._content(content)}")

        lines = [f"start: {self._reasoning()} ({' | '.join(alternatives)})"]
        lines += [name + definition for definition, name in self._name_by_definition.items()]
        grammars = [{"lark_grammar": "\n".join(lines)}]
        if isinstance(content, str):
            grammars.append({"name": "content", "lark_grammar": content})
        return json.dumps({"grammars": grammars})

    def _content(self, content: Schema | str | None) -> str:
        """Returns the expression for the content: free text, the client's own grammar, or JSON under a schema."""
        if content is None:
            return self._free_text(self._format.tool_calls.marker if self._format.tool_calls else "")
        if isinstance(content, str):
            return "@content"
        return self._define_rule(json_rule(content))

    def _reasoning(self) -> str:
        """Returns the expression for reasoning, optional unless the prompt has opened it, or "" if none may come."""
        reasoning = self._format.reasoning
        if not reasoning or not (self._may_reason or self._format.starts_in_reasoning):
            return ""

        is_harmony = reasoning == HARMONY_CHANNELS
        after_closing = self._literal("<|start|>assistant") if is_harmony else r"/\n{1,2}/?"
        body = f"{self._text_then(reasoning.closing)} {after_closing}"
        if self._format.starts_in_reasoning:
            return body

        opening = self._literal(reasoning.opening)
        if not is_harmony and reasoning.opening not in self._special_ids:  # free text could match it too
            opening = self._define_rule(opening, lazy=True)
        return f"({opening} {body})?"

    def _tool_calls(self, call_format: ToolCallFormat, tools: Mapping[str, Schema], *, after_text: bool) -> str:
        """Returns the expression for one or more tool calls. `after_text` says that free text is also allowed.

        That text may then come before the calls, except in Llama's and gpt-oss's formats.
        """
        calls = []
        for name, arguments_schema in tools.items():
            head = self._call_head(call_format, name, after_text)
            arguments = self._define_rule(json_rule(arguments_schema))
            calls.append(f"{head} {arguments} {self._literal(call_format.tail)}")
        call = self._define_rule(" | ".join(calls))

        if after_text and call_format.marker and self._format.reasoning != HARMONY_CHANNELS:
            marker = self._text_then(call_format.marker)
        else:
            marker = self._literal(call_format.marker)

        more_calls = ""
        if self._format.allows_parallel_calls and call_format.separator:
            more_calls = f"({self._literal(call_format.separator)} {call})*"
        opening = self._literal(call_format.opening)
        closing = self._literal(call_format.closing)
        return f"{marker} {opening} {call} {more_calls} {closing}"

    def _call_head(self, call_format: ToolCallFormat, name: str, after_text: bool) -> str:
        """Returns the expression for the text before a call's arguments, which names the tool."""
        head = call_format.head.replace("NAME", name)
        if call_format != LLAMA:
            return self._literal(head)
        if after_text:
            return self._define_rule(json.dumps(head), lazy=True)
        # The lexer never backtracks, so a head that could also start JSON content is split into JSON's own lexemes.
        return " ".join(map(json.dumps, _JSON_TOKEN.findall(head)))

    def _literal(self, text: str) -> str:
        """Returns the expression for exactly this text, with each marker that is a special token given by its id."""
        lexemes = []
        for part in MARKER.split(text):
            if not part:
                continue
            if part in self._special_ids:
                lexemes.append(f"<[{self._special_ids[part]}]>")
            else:
                lexemes.append(json.dumps(part))
        return " ".join(lexemes)

    def _text_then(self, marker: str) -> str:
        """Returns the expression for any text followed by the marker."""
        if marker in self._special_ids:
            return f"{self._free_text(marker)} {self._literal(marker)}"
        return self._define_rule(f"{_ANY_TEXT} {json.dumps(marker)}", lazy=True)

    def _free_text(self, marker: str) -> str:
        """Returns the expression for any text, which may be empty.

        If the marker is a special token, the text may not spell it, since the parser would take that for the token.
        """
        definition = ": /(?s:.+)/"
        if marker in self._special_ids:
            definition += f" & ~({_ANY_TEXT} {json.dumps(marker)} {_ANY_TEXT})"
        return self._define(definition, "TEXT") + "?"

    def _define_rule(self, body: str, *, lazy: bool = False) -> str:
        """Defines a rule and returns its name. A lazy rule ends at its first match, and so wins over free text."""
        attribute = "[lazy]" if lazy else ""
        return self._define(f"{attribute}: {body}", "rule")

    def _define(self, definition: str, name_prefix: str) -> str:
        """Returns the name of the rule or terminal with this definition, which is added if it is new."""
        new_name = f"{name_prefix}{len(self._name_by_definition)}"
        return self._name_by_definition.setdefault(definition, new_name)
