"""Describes how each family of models writes its reasoning and its tool calls."""

import re
from collections.abc import Collection
from typing import NamedTuple

# A marker is a tag such as <think> or [TOOL_CALLS]. It may be a special token, an added token or several plain tokens.
MARKER = re.compile(r"(<[|/]?[a-z_]+\|?>|\[/?[A-Z_]+\])")
PYTHON_TAG = "<|python_tag|>"


class ReasoningFormat(NamedTuple):
    """The text that opens a model's reasoning, and the text that closes it."""

    opening: str
    closing: str


THINK_TAGS = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK_TAGS = ReasoningFormat("[THINK]", "[/THINK]")
# gpt-oss reasons in one channel and answers in another.
HARMONY_CHANNELS = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>")


class ToolCallFormat(NamedTuple):
    """The text that a model writes around the JSON arguments of its tool calls.

    The order is: marker, opening, head, arguments, tail, [separator, head, arguments, tail]..., closing.
    """

    family: str
    marker: str
    head: str  # NAME stands for the tool's name
    tail: str = ""
    separator: str = ""
    opening: str = ""
    closing: str = ""


HERMES = ToolCallFormat(
    "Hermes and Qwen",
    marker="<tool_call>",
    head='\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n<tool_call>",
)
LLAMA = ToolCallFormat("Llama 3", marker="", head='{"name": "NAME", "parameters": ', tail="}")
MISTRAL_LIST = ToolCallFormat(
    "Mistral",
    marker="[TOOL_CALLS]",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    separator=", ",
    opening="[",
    closing="]",
)
MISTRAL = ToolCallFormat("Mistral", marker="[TOOL_CALLS]", head="NAME[ARGS]", separator="[TOOL_CALLS]")
HARMONY = ToolCallFormat(
    "gpt-oss", marker="<|channel|>", head="commentary to=functions.NAME <|constrain|>json<|message|>"
)
TOOL_CALL_FORMATS = (HERMES, LLAMA, MISTRAL_LIST, MISTRAL, HARMONY)


class OutputFormat(NamedTuple):
    """What the output for one request may contain, and in which formats."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # the prompt has already opened the reasoning
    tool_calls: ToolCallFormat | None = None
    tool_names: Collection[str] = ()  # the offered tools, by which a call that has no marker is told from other JSON
    allows_parallel_calls: bool = True
    has_structured_content: bool = False  # a schema or a grammar constrains the content, so a marker in it is text
    skipped_tokens: tuple[str, ...] = ()  # special tokens that are left out of the content and the reasoning

    @property
    def markers(self) -> list[str]:
        """Returns every marker in the reasoning format and the tool call format."""
        texts = [*(self.reasoning or ()), *(self.tool_calls or ())]
        return MARKER.findall(" ".join(texts))

    def contains_marker(self, text: str) -> bool:
        """Returns whether the text contains one of this format's markers."""
        found = MARKER.findall(text)
        return bool(found) and not set(found).isdisjoint(self.markers)
