"""How each family of models writes its reasoning and its calls, and what one answer is expected to hold."""

import re
from collections.abc import Collection
from typing import NamedTuple

# Each may be a special token, an ordinary added token, or several plain ones.
MARKER = re.compile(r"(<[|/]?[a-z_]+\|?>|\[/?[A-Z_]+\])")
PYTHON_TAG = "<|python_tag|>"


class Thinking(NamedTuple):
    opening: str
    closing: str


THINK = Thinking("<think>", "</think>")
MISTRAL_THINK = Thinking("[THINK]", "[/THINK]")
CHANNELS = Thinking("<|channel|>analysis<|message|>", "<|end|>")  # gpt-oss, whose answer is in a channel too


class CallFormat(NamedTuple):
    """Calls are written as: marker, opening, head, arguments, tail, [between, head, arguments, tail]..., closing."""

    family: str
    marker: str
    head: str  # with NAME for the tool's
    tail: str = ""
    between: str = ""
    opening: str = ""
    closing: str = ""


HERMES = CallFormat(
    "Hermes and Qwen", "<tool_call>", '\n{"name": "NAME", "arguments": ', "}\n</tool_call>", "\n<tool_call>"
)
LLAMA = CallFormat("Llama 3", "", '{"name": "NAME", "parameters": ', "}")
MISTRAL_LIST = CallFormat("Mistral", "[TOOL_CALLS]", '{"name": "NAME", "arguments": ', "}", ", ", "[", "]")
MISTRAL = CallFormat("Mistral", "[TOOL_CALLS]", "NAME[ARGS]", between="[TOOL_CALLS]")
HARMONY = CallFormat("gpt-oss", "<|channel|>", "commentary to=functions.NAME <|constrain|>json<|message|>")
FORMATS = (HERMES, LLAMA, MISTRAL_LIST, MISTRAL, HARMONY)


class Expected(NamedTuple):
    """Of one answer."""

    thinking: Thinking | None = None
    mid_thought: bool = False  # the prompt has opened the reasoning
    calls: CallFormat | None = None
    names: Collection[str] = ()  # of the tools that are offered
    parallel: bool = True
    json_content: bool = False  # a schema or a grammar holds the content, so a marker within it is text
    hidden: tuple[str, ...] = ()  # special tokens that are left out of content and reasoning

    @property
    def markers(self) -> list[str]:
        return MARKER.findall(" ".join([*(self.thinking or ()), *(self.calls or ())]))

    def has_marker(self, text: str) -> bool:
        found = MARKER.findall(text)
        return bool(found) and not set(found).isdisjoint(self.markers)
