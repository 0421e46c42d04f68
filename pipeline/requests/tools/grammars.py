"""Lark grammars that hold an answer to a call, to a schema, or to either, after any reasoning."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pipeline.requests.tools.formats import CHANNELS, LLAMA, MARKER, CallFormat, Expected
from pipeline.runtime.constraints import json_rule

Schema = dict[str, Any]
_ANYTHING = "/(?s:.*)/"
_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] |.')


class Grammar:
    def __init__(self, expected: Expected, special_ids: Mapping[str, int], *, may_think: bool) -> None:
        """`may_think` lets the answer open its reasoning."""
        self._expected, self._special, self._may_think = expected, special_ids, may_think
        self._rules: dict[str, str] = {}  # the name of each, by what follows it

    def written(self, tools: Mapping[str, Schema], content: Schema | str | None, *, must_call: bool) -> str:
        """`tools` has each one's arguments. `content` is a schema, a Lark grammar, or None for any text."""
        expected, form = self._expected, self._expected.calls
        free = not (must_call or content is not None)
        choices = [self._calls(form, tools, after_text=free)] if form else []
        if not must_call:
            header = self._literal("<|channel|>final<|message|>") if expected.thinking == CHANNELS else ""
            choices.append(f"{header} {self._content(content)}")
        lines = [f"start: {self._reasoning()} ({' | '.join(choices)})"]
        grammars = [{"lark_grammar": "\n".join(lines + [name + body for body, name in self._rules.items()])}]
        if isinstance(content, str):
            grammars.append({"name": "content", "lark_grammar": content})
        return json.dumps({"grammars": grammars})

    def _content(self, content: Schema | str | None) -> str:
        if content is None:
            return self._free(self._expected.calls.marker if self._expected.calls else "")
        return "@content" if isinstance(content, str) else self._rule(json_rule(content))

    def _reasoning(self) -> str:
        if not ((thinking := self._expected.thinking) and (self._may_think or self._expected.mid_thought)):
            return ""
        then = self._literal("<|start|>assistant") if thinking == CHANNELS else r"/\n{1,2}/?"
        rest = f"{self._up_to(thinking.closing)} {then}"
        if self._expected.mid_thought:
            return rest
        is_text = thinking != CHANNELS and thinking.opening not in self._special
        opening = self._literal(thinking.opening)
        return f"({self._rule(opening, lazy=True) if is_text else opening} {rest})?"

    def _calls(self, form: CallFormat, tools: Mapping[str, Schema], *, after_text: bool) -> str:
        calls = [
            f"{self._head(form, name, after_text)} {self._rule(json_rule(arguments))} {self._literal(form.tail)}"
            for name, arguments in tools.items()
        ]
        call = self._rule(" | ".join(calls))
        in_text = after_text and form.marker and self._expected.thinking != CHANNELS
        marker = self._up_to(form.marker) if in_text else self._literal(form.marker)
        more = f"({self._literal(form.between)} {call})*" if self._expected.parallel and form.between else ""
        return f"{marker} {self._literal(form.opening)} {call} {more} {self._literal(form.closing)}"

    def _head(self, form: CallFormat, name: str, after_text: bool) -> str:
        head = form.head.replace("NAME", name)
        if form != LLAMA:
            return self._literal(head)
        if after_text:
            return self._rule(json.dumps(head), lazy=True)
        # The lexer never goes back, so a head that could be the start of the content is cut as JSON is.
        return " ".join(map(json.dumps, _JSON_TOKEN.findall(head)))

    def _literal(self, text: str) -> str:
        parts = filter(None, MARKER.split(text))
        return " ".join(f"<[{self._special[part]}]>" if part in self._special else json.dumps(part) for part in parts)

    def _up_to(self, marker: str) -> str:
        """Any text, and then the marker."""
        if marker in self._special:
            return f"{self._free(marker)} {self._literal(marker)}"
        return self._rule(f"{_ANYTHING} {json.dumps(marker)}", lazy=True)

    def _free(self, marker: str) -> str:
        """Any text. It may not spell a special marker, which the parser would take for the token."""
        spelt = f" & ~({_ANYTHING} {json.dumps(marker)} {_ANYTHING})" if marker in self._special else ""
        return self._rules.setdefault(f": /(?s:.+)/{spelt}", f"TEXT{len(self._rules)}") + "?"

    def _rule(self, body: str, *, lazy: bool = False) -> str:
        """A lazy one ends at its first match, and so wins over free text that matches as well."""
        return self._rules.setdefault(f"{'[lazy]' * lazy}: {body}", f"rule{len(self._rules)}")
