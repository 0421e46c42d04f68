"""Detects the formats in which a chat template writes reasoning and tool calls.

One marker serves several tool call formats, so a made-up call is rendered and then parsed with each format in turn.
"""

import json
from functools import cached_property
from typing import NamedTuple

from pipeline.errors import Problem, Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.tools.events import join_events
from pipeline.requests.tools.formats import (
    HARMONY,
    HARMONY_CHANNELS,
    MARKER,
    MISTRAL_THINK_TAGS,
    THINK_TAGS,
    TOOL_CALL_FORMATS,
    OutputFormat,
    ReasoningFormat,
    ToolCallFormat,
)
from pipeline.requests.tools.parser import OutputParser
from pipeline.spec.work import GenerateRequest, Message, TemplateArgs
from pipeline.text import common_prefix_len

_PROMPT_TAIL_TOKENS = 32  # enough for a marker and the whitespace after it, however they are tokenized

_TEST_TOOL_NAME = "feed_zebra"
_TEST_ARGUMENTS = {"bales": 2}
_TEST_TOOL = {
    "type": "function",
    "function": {
        "name": _TEST_TOOL_NAME,
        "description": "Feeds it.",
        "parameters": {"type": "object", "properties": {"bales": {"type": "integer", "description": "How many."}}},
    },
}


class ToolSupport(NamedTuple):
    """How a chat template writes tool calls."""

    format: ToolCallFormat
    allows_parallel_calls: bool  # whether one message may have several calls


class TemplateInspector:
    """Finds out how a tokenizer's chat template handles reasoning and tools."""

    def __init__(self, tokenizer: Tokenizer, template_args: TemplateArgs) -> None:
        self.reasoning = _detect_reasoning_format(tokenizer)
        self._tokenizer = tokenizer
        self._template_args = {**template_args, "tools": [_TEST_TOOL]}

    @cached_property
    def tool_support(self) -> ToolSupport | Problem:
        """Returns how the template writes tool calls, or a Problem that says why the model cannot use tools."""
        try:
            prompt = self._render()
            if _TEST_TOOL_NAME not in prompt:
                return Problem("The model's chat template leaves tools out of the prompt")
            with_text = self._render(Message("assistant", "Yes"))
            with_call = self._render(_message_with_calls(1))
        except Refused as refusal:
            return refusal.details[0]

        if with_call.startswith(prompt) and not self._ends_with_reasoning_opening(prompt):
            answer_start = len(prompt)
        else:
            answer_start = common_prefix_len(with_text, with_call)

        for call_format in TOOL_CALL_FORMATS:
            # gpt-oss's calls go with its channels, and no other format's do.
            suits_reasoning = (call_format == HARMONY) == (self.reasoning == HARMONY_CHANNELS)
            if suits_reasoning and self._count_test_calls(call_format, with_call[answer_start:]) == 1:
                return ToolSupport(call_format, self._writes_two_calls(call_format, answer_start))

        families = ", ".join(dict.fromkeys(call_format.family for call_format in TOOL_CALL_FORMATS))
        return Problem(f"The model's chat template writes calls in none of the formats that can be parsed: {families}")

    def prompt_tail(self, request: GenerateRequest) -> str:
        """Returns the text of the prompt's last few tokens, with special tokens and without trailing whitespace."""
        return self._tokenizer.decode(request.token_ids[-_PROMPT_TAIL_TOKENS:], skip_special=False).rstrip()

    def starts_in_reasoning(self, request: GenerateRequest) -> bool:
        """Returns whether the answer to a chat begins inside reasoning that the prompt has opened."""
        if not (self.reasoning and request.continues_text):
            return self._ends_with_reasoning_opening(self.prompt_tail(request))
        # A message that the answer continues may have opened the reasoning long before its end.
        prompt = self._tokenizer.decode(request.token_ids, skip_special=False)
        return prompt.rfind(self.reasoning.opening) > prompt.rfind(self.reasoning.closing)

    def may_open_reasoning(self, request: GenerateRequest) -> bool:
        """Returns whether the model may open reasoning at the start of its answer."""
        if not self.reasoning or request.continues_text:
            return False
        if self.prompt_tail(request).endswith(self.reasoning.closing):  # how a template turns reasoning off
            return False
        # A model that reasons has a single token for the marker.
        marker = MARKER.findall(self.reasoning.opening)[0]
        if marker in self._tokenizer.special_ids():
            return True
        return len(self._tokenizer.encode(marker, add_special_tokens=False)) == 1

    def _ends_with_reasoning_opening(self, prompt: str) -> bool:
        return self.reasoning is not None and prompt.rstrip().endswith(self.reasoning.opening)

    def _render(self, *answer: Message) -> str:
        """Returns the text of a chat with one question and the test tool, then `answer` or the generation prompt.

        Raises Refused if the template cannot render the chat.
        """
        template_args = self._template_args | {"add_generation_prompt": not answer}
        return self._tokenizer.chat_text((Message("user", "Hello"), *answer), template_args)

    def _writes_two_calls(self, call_format: ToolCallFormat, answer_start: int) -> bool:
        """Returns whether the template writes both calls of a message. Some raise at the second, and some drop it."""
        try:
            text = self._render(_message_with_calls(2))
        except Refused:
            return False
        return self._count_test_calls(call_format, text[answer_start:]) == 2

    def _count_test_calls(self, call_format: ToolCallFormat, text: str) -> int:
        """Returns how many correct calls to the test tool are parsed from the text in this format.

        Returns 0 if the arguments of any call are not JSON.
        """
        parser = OutputParser(OutputFormat(self.reasoning, tool_calls=call_format, tool_names=[_TEST_TOOL_NAME]))
        output = join_events([*parser.feed(text), *parser.finish()])
        try:
            calls = [(call.name, json.loads(call.arguments)) for call in output.calls]
        except ValueError:
            return 0
        return calls.count((_TEST_TOOL_NAME, _TEST_ARGUMENTS))


def _detect_reasoning_format(tokenizer: Tokenizer) -> ReasoningFormat | None:
    """Returns the reasoning format whose markers occur in the source of a chat template, or None if none's do."""
    source = "".join(template.source for template in tokenizer.templates.values())
    if "<|channel|>" in source:
        return HARMONY_CHANNELS
    for reasoning in (THINK_TAGS, MISTRAL_THINK_TAGS):
        if reasoning.opening in source or reasoning.closing in source:
            return reasoning
    return None


def _message_with_calls(num_calls: int) -> Message:
    """Returns an assistant's message that calls the test tool `num_calls` times."""
    function = {"name": _TEST_TOOL_NAME, "arguments": _TEST_ARGUMENTS}
    calls = tuple({"id": f"abcdefgh{n}", "type": "function", "function": function} for n in range(num_calls))
    return Message("assistant", "", tool_calls=calls)
