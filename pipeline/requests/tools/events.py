"""What an answer is found to hold, piece by piece and as a whole."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class ContentDelta:
    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class ToolCallStart:
    index: int
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    """The model's own characters."""

    index: int
    text: str


OutputEvent = ContentDelta | ReasoningDelta | ToolCallStart | ArgumentsDelta


class ToolCall(NamedTuple):
    name: str
    arguments: str


class ParsedOutput(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


def join_events(events: Iterable[OutputEvent]) -> ParsedOutput:
    content, reasoning, calls = "", "", list[ToolCall]()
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
