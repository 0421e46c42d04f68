"""The events that the output parser streams, and the whole output that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class ContentDelta:
    """The next piece of the answer's text."""

    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    """The next piece of the model's reasoning."""

    text: str


@dataclass(frozen=True)
class ToolCallStart:
    """The start of the tool call with this index. Its arguments follow."""

    index: int
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    """The next piece of a tool call's JSON arguments, exactly as the model wrote it."""

    index: int
    text: str


OutputEvent = ContentDelta | ReasoningDelta | ToolCallStart | ArgumentsDelta


class ToolCall(NamedTuple):
    """A tool's name, and the JSON text of the arguments that the model called it with."""

    name: str
    arguments: str


class ParsedOutput(NamedTuple):
    """A whole output, split into content, reasoning and tool calls."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


def join_events(events: Iterable[OutputEvent]) -> ParsedOutput:
    """Returns the whole output that the events add up to."""
    content = ""
    reasoning = ""
    calls: list[ToolCall] = []
    for event in events:
        match event:
            case ContentDelta(text):
                content += text
            case ReasoningDelta(text):
                reasoning += text
            case ToolCallStart(_, name):
                calls.append(ToolCall(name, ""))
            case ArgumentsDelta(index, text):
                calls[index] = ToolCall(calls[index].name, calls[index].arguments + text)
    return ParsedOutput(content, reasoning, tuple(calls))
